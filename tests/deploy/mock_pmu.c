/* Wraps the stub driver with the inference hooks and a PMU. The host sends the cycles of each stream. */
#include <pmu_ethosu.h>
#include <string.h>

#include "host.h"

struct mock_pmu mock_pmu;

int __real_ethosu_invoke_v3(struct ethosu_driver*, const void*, int, uint64_t*, const size_t*, int, void*);

int __wrap_ethosu_invoke_v3(struct ethosu_driver* driver, const void* payload, int bytes, uint64_t* bases,
                            const size_t* sizes, int count, void* user_arg) {
  mock_pmu = (struct mock_pmu){.counts = {1, 1, 1, 1}}; /* The driver resets the NPU. */
  ethosu_inference_begin(driver, user_arg);
  int status = __real_ethosu_invoke_v3(driver, payload, bytes, bases, sizes, count, user_arg);
  uint32_t cycles = host_receive_word();
  for (int index = 0; index < 4; ++index) {
    uint32_t event = mock_pmu.events[index];
    if (mock_pmu.is_enabled && mock_pmu.enabled_counters >> index & 1) {
      mock_pmu.counts[index] += event == ETHOSU_PMU_NPU_ACTIVE ? cycles : 100 * event;
    }
  }
  ethosu_inference_end(driver, user_arg);
  return status;
}
