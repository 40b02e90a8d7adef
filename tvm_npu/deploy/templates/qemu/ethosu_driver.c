/* Refuses what Arm's driver or a Corstone-300 would, and hands each stream with its memory to the host's simulator.
 * The host checks the payload's content: its magic number, its actions and the NPU that it is for. */
#include "ethosu_driver.h"

#include "host.h"

enum { MAX_REGIONS = 8, FAST_REGION = 2, ALIGNMENT = 16, CACHE_LINE = 32, MAX_CLEANED = 4, CHUNK_BYTES = 1024 };

static struct ethosu_driver* only;
static struct {
  const uint64_t* bases; /* null while the NPU is idle */
  const size_t* sizes;
  int count, cleaned_count;
  struct { uintptr_t start, end; } cleaned[MAX_CLEANED];
} job;

int ethosu_init(struct ethosu_driver* driver, void* registers, const void* fast_memory, size_t fast_memory_size,
                uint32_t secure, uint32_t privileged) {
  (void)registers, (void)secure, (void)privileged;
  *driver = (struct ethosu_driver){(uintptr_t)fast_memory, fast_memory_size, false};
  only = driver;
  return 0;
}

void ethosu_irq_handler(struct ethosu_driver* driver) { (void)driver; }

struct ethosu_driver* ethosu_reserve_driver(void) {
  if (!only || only->reserved) host_exit("waits for ever to reserve a driver\n");
  only->reserved = true;
  return only;
}

void ethosu_release_driver(struct ethosu_driver* driver) { driver->reserved = false; }

/* The NPU cannot reach the CPU's tightly coupled memories. */
static bool is_usable(uint64_t address) {
  uint64_t memory = address >> 24 & ~0x10u; /* that bit chooses the secure alias */
  return address % ALIGNMENT == 0 && memory != 0x00 && memory != 0x20;
}

int ethosu_invoke_async(struct ethosu_driver* driver, const void* payload, int bytes, uint64_t* bases,
                        const size_t* sizes, int count, void* user_arg) {
  (void)user_arg;
  if (job.bases || driver != only || !driver->reserved || count > MAX_REGIONS || !is_usable((uintptr_t)payload)) return -1;
  if (driver->fast_memory && count > FAST_REGION) {
    if (sizes[FAST_REGION] > driver->fast_memory_size) return -1;
    bases[FAST_REGION] = driver->fast_memory;
  }
  for (int region = 0; region < count; ++region) {
    if (!is_usable(bases[region])) return -1;
  }

  host_send((uint32_t[]){MESSAGE_STREAM, (uint32_t)bytes, (uint32_t)count}, 12);
  host_send(payload, (size_t)bytes);
  for (int region = 0; region < count; ++region) {
    host_send_word(sizes[region]);
    host_send((const void*)(uintptr_t)bases[region], sizes[region]);
  }
  job.bases = bases;
  job.sizes = sizes;
  job.count = count;
  job.cleaned_count = 0;
  return 0;
}

void ethosu_stub_clean_dcache(const void* address, size_t bytes) {
  if (job.cleaned_count == MAX_CLEANED) host_exit("cleans too many ranges of the data cache\n");
  job.cleaned[job.cleaned_count].start = (uintptr_t)address / CACHE_LINE * CACHE_LINE;
  job.cleaned[job.cleaned_count++].end = ((uintptr_t)address + bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

/* As with a data cache, the CPU's writes during the job are lost, except that cleaned lines replace the NPU's. */
static void receive_region(uint8_t* data, size_t bytes) {
  static uint8_t chunk[CHUNK_BYTES];
  for (size_t start = 0; start < bytes; start += CHUNK_BYTES) {
    size_t length = bytes - start < CHUNK_BYTES ? bytes - start : CHUNK_BYTES;
    host_receive(chunk, length);
    for (size_t index = 0; index < length; ++index) {
      uintptr_t address = (uintptr_t)(data + start + index);
      bool is_cleaned = false;
      for (int range = 0; range < job.cleaned_count; ++range) {
        is_cleaned |= job.cleaned[range].start <= address && address < job.cleaned[range].end;
      }
      if (!is_cleaned) data[start + index] = chunk[index];
    }
  }
}

int ethosu_wait(struct ethosu_driver* driver, bool block) {
  if (driver != only || !block || !job.bases) return -2;
  int status = (int)host_receive_word();
  for (int region = 1; status == 0 && region < job.count; ++region) {
    uint8_t* data = (uint8_t*)(uintptr_t)job.bases[region];
    if (job.cleaned_count) {
      receive_region(data, job.sizes[region]);
    } else {
      host_receive(data, job.sizes[region]);
    }
  }
  job.bases = NULL;
  return status;
}

int ethosu_invoke_v3(struct ethosu_driver* driver, const void* payload, int bytes, uint64_t* bases, const size_t* sizes,
                     int count, void* user_arg) {
  int status = ethosu_invoke_async(driver, payload, bytes, bases, sizes, count, user_arg);
  return status != 0 ? status : ethosu_wait(driver, true);
}
