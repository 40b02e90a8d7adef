/* The part of the driver's PMU interface that the self-test uses. Each family has only its own port events. */
#include <ethosu_driver.h>

enum { ETHOSU_PMU_CNT1_Msk = 1, ETHOSU_PMU_CNT2_Msk = 2, ETHOSU_PMU_CNT3_Msk = 4, ETHOSU_PMU_CNT4_Msk = 8 };
#define ETHOSU_PMU_CCNT_Msk (1u << 31)

enum ethosu_pmu_event_type {
  ETHOSU_PMU_NPU_IDLE,
  ETHOSU_PMU_NPU_ACTIVE,
#ifdef ETHOSU85
  ETHOSU_PMU_SRAM_RD_DATA_BEAT_RECEIVED,
  ETHOSU_PMU_SRAM_WR_DATA_BEAT_WRITTEN,
  ETHOSU_PMU_EXT_RD_DATA_BEAT_RECEIVED
#else
  ETHOSU_PMU_AXI0_RD_DATA_BEAT_RECEIVED,
  ETHOSU_PMU_AXI0_WR_DATA_BEAT_WRITTEN,
  ETHOSU_PMU_AXI1_RD_DATA_BEAT_RECEIVED
#endif
};

void ethosu_inference_begin(struct ethosu_driver* driver, void* user_arg);
void ethosu_inference_end(struct ethosu_driver* driver, void* user_arg);

extern struct mock_pmu {
  bool is_enabled;
  uint32_t enabled_counters, events[4], counts[4];
} mock_pmu;

#define ETHOSU_PMU_Enable(driver) ((void)(driver), mock_pmu.is_enabled = true)
#define ETHOSU_PMU_Disable(driver) ((void)(driver), mock_pmu.is_enabled = false)
#define ETHOSU_PMU_Set_EVTYPER(driver, index, event) (mock_pmu.events[index] = (event))
#define ETHOSU_PMU_CNTR_Enable(driver, mask) (mock_pmu.enabled_counters |= (mask))
#define ETHOSU_PMU_EVCNTR_ALL_Reset(driver) memset(mock_pmu.counts, 0, sizeof mock_pmu.counts)
#define ETHOSU_PMU_Get_EVCNTR(driver, index) mock_pmu.counts[index]
#define ETHOSU_PMU_PMCCNTR_CFG_Set_Start_Event(driver, event) (void)(event)
#define ETHOSU_PMU_PMCCNTR_CFG_Set_Stop_Event(driver, event) (void)(event)
#define ETHOSU_PMU_CYCCNT_Reset(driver) (void)(driver)
#define ETHOSU_PMU_Get_CNTR_OVS(driver) 0u
#define ETHOSU_PMU_Get_CCNTR(driver) 0u
