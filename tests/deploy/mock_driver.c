/* Adds the behaviour of particular driver versions to the stand-in driver, through the linker's --wrap. */
#include <ethosu_driver.h>
#include <string.h>

struct ethosu_driver* __real_ethosu_reserve_driver(void);
int __real_ethosu_invoke_v3(struct ethosu_driver*, const void*, int, uint64_t*, const size_t*, int, void*);

#ifdef MOCK_ARENA_CONFIG /* Driver 1.0 built with this value of NPU_REGIONCFG_1. */
unsigned int ethosu_config_select(uint64_t address, int index) {
  (void)address;
  return index < 1 ? 3 : index == 1 ? MOCK_ARENA_CONFIG : 1;
}
#endif

#ifdef MOCK_CACHE_MASK /* Driver 0.16: the NPU's memory matches the CPU's only for the regions in the masks. */
enum { REGION_COUNT = 4, REGION_BYTES = 65536 };
__attribute__((aligned(16), section(".bss.noinit.tvm"))) static uint8_t npu_memory[REGION_COUNT][REGION_BYTES];
uint8_t mock_flush_mask = 1 << 1, mock_invalidate_mask = 1 << 1;

void ethosu_set_basep_cache_mask(struct ethosu_driver* driver, uint8_t flush_mask, uint8_t invalidate_mask) {
  (void)driver;
  mock_flush_mask = flush_mask;
  mock_invalidate_mask = invalidate_mask;
}
#endif

struct ethosu_driver* __wrap_ethosu_reserve_driver(void) {
#ifdef ETHOSU_MULTI_VARIANT
  return NULL;
#else
  return __real_ethosu_reserve_driver();
#endif
}

int __wrap_ethosu_invoke_v3(struct ethosu_driver* driver, const void* payload, int bytes, uint64_t* bases,
                            const size_t* sizes, int count, void* user_arg) {
#if defined(ETHOSU_MULTI_VARIANT)
  struct ethosu_driver* selected = driver ? driver : __real_ethosu_reserve_driver();
  int status = __real_ethosu_invoke_v3(selected, payload, bytes, bases, sizes, count, user_arg);
  if (!driver) ethosu_release_driver(selected);
  return status;
#elif defined(MOCK_CACHE_MASK)
  uint64_t npu_bases[REGION_COUNT] = {bases[0]};
  for (int region = 1; region < count; ++region) {
    if (sizes[region] > REGION_BYTES) return -1;
    npu_bases[region] = (uintptr_t)npu_memory[region];
    if (mock_flush_mask >> region & 1) memcpy(npu_memory[region], (void*)(uintptr_t)bases[region], sizes[region]);
  }
  int status = __real_ethosu_invoke_v3(driver, payload, bytes, npu_bases, sizes, count, user_arg);
  for (int region = 1; region < count; ++region) {
    if (mock_invalidate_mask >> region & 1) memcpy((void*)(uintptr_t)bases[region], npu_memory[region], sizes[region]);
  }
  return status;
#else
  return __real_ethosu_invoke_v3(driver, payload, bytes, bases, sizes, count, user_arg);
#endif
}
