/* Corstone-300 (MPS3 AN547), for the Shared_Sram memory mode. The NPU reaches SRAM and DDR, but neither TCM. */
MEMORY {
  ITCM (rx) : ORIGIN = 0x00000000, LENGTH = 512K
  DTCM (rw) : ORIGIN = 0x20000000, LENGTH = 512K
  SRAM (rw) : ORIGIN = 0x21000000, LENGTH = 2M
  DDR (r) : ORIGIN = 0x60000000, LENGTH = 32M
}

ENTRY(reset)
stack_top = ORIGIN(DTCM) + LENGTH(DTCM);

SECTIONS {
  /* The model's sections come first, or the wildcards .rodata* and .bss* would take them. */
  .model : { *(.rodata.tvm) } > DDR
  .arena (NOLOAD) : { *(.bss.noinit.tvm) *(.bss.ethosu_fast_memory) *(.bss.tvm_resident) } > SRAM

  .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > ITCM
  .ARM.exidx : { *(.ARM.exidx*) } > ITCM
  .data : ALIGN(4) { data_start = .; *(.data*) data_end = .; } > DTCM AT > ITCM
  data_image = LOADADDR(.data);
  .bss (NOLOAD) : { bss_start = .; *(.bss*) *(COMMON) bss_end = .; } > DTCM
  end = ALIGN(8); /* the C library's heap, where the driver keeps its semaphores */
}
