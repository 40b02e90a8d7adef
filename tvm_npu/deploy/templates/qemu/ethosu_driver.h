/* Stands in for Arm's Ethos-U core driver where there is no NPU, with the calls that applications make. */
#ifndef ETHOSU_DRIVER_H
#define ETHOSU_DRIVER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifndef ETHOSU_DRIVER_VERSION_MAJOR
#define ETHOSU_DRIVER_VERSION_MAJOR 1
#define ETHOSU_DRIVER_VERSION_MINOR 0
#endif

struct ethosu_driver {
  uint64_t fast_memory;
  size_t fast_memory_size;
  bool reserved;
};

int ethosu_init(struct ethosu_driver* driver, void* registers, const void* fast_memory, size_t fast_memory_size,
                uint32_t secure, uint32_t privileged);
void ethosu_irq_handler(struct ethosu_driver* driver);
struct ethosu_driver* ethosu_reserve_driver(void);
void ethosu_release_driver(struct ethosu_driver* driver);
int ethosu_invoke_v3(struct ethosu_driver* driver, const void* payload, int bytes, uint64_t* bases, const size_t* sizes,
                     int count, void* user_arg);
int ethosu_invoke_async(struct ethosu_driver* driver, const void* payload, int bytes, uint64_t* bases,
                        const size_t* sizes, int count, void* user_arg);
int ethosu_wait(struct ethosu_driver* driver, bool block);

/* Not in Arm's driver: makes the CPU's writes to these cache lines, since ethosu_invoke_async(), survive the wait. */
void ethosu_stub_clean_dcache(const void* address, size_t bytes);

#define ethosu_invoke(driver, payload, bytes, bases, sizes, count) \
  ethosu_invoke_v3(driver, payload, bytes, bases, sizes, count, NULL)

#endif
