/* Everything but the vectors and the stack is in DDR, so that a model of any size fits. */
MEMORY {
  ITCM (rx) : ORIGIN = 0x00000000, LENGTH = 512K
  DTCM (rw) : ORIGIN = 0x20000000, LENGTH = 512K
  DDR (rwx) : ORIGIN = 0x60000000, LENGTH = 2047M
}

ENTRY(reset)
stack_top = ORIGIN(DTCM) + LENGTH(DTCM);

SECTIONS {
  .vectors : { KEEP(*(.vectors)) } > ITCM
  .text : { *(.text*) *(.rodata*) *(.ARM.exidx*) } > DDR
  .data : ALIGN(4096) { *(.data*) } > DDR
  .pools (NOLOAD) : ALIGN(4096) {
    guard_below = .;
    . += 256;
    *(.bss.noinit.tvm) *(.bss.ethosu_fast_memory) *(.bss.tvm_resident)
    guard_above = .;
    . += 256;
  } > DDR
  .bss (NOLOAD) : { *(.bss*) *(COMMON) } > DDR /* the emulator's memory starts as zeros */
}
