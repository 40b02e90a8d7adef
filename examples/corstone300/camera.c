/* Classifies an RGB565 camera frame while storing only one of its lines. Compile the model with --streamed-input.
 * The callback crops the frame to a square, converts it to grey, and shrinks it to the model's input by averaging. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tvmgen_default.h"

enum { FRAME_WIDTH = 320, FRAME_HEIGHT = 240, CROP_LEFT = (FRAME_WIDTH - FRAME_HEIGHT) / 2 };
enum { INPUT_HEIGHT = TVMGEN_DEFAULT_INPUT_ROW_COUNT, INPUT_WIDTH = TVMGEN_DEFAULT_INPUT_ROW_BYTES };

static const char* const classes[] = {"circle", "triangle", "square", "cross"};

struct camera {
  uint32_t next_line;
  uint16_t line[FRAME_WIDTH];
};

/* Stands in for a camera driver, which waits for the next line. The frame shows the outline of a square. */
static void capture_line(struct camera* camera) {
  int y = (int)camera->next_line++;
  for (int x = 0; x < FRAME_WIDTH; ++x) {
    int distance_x = abs(x - FRAME_WIDTH / 2), distance_y = abs(y - FRAME_HEIGHT / 2);
    int distance = distance_x > distance_y ? distance_x : distance_y;
    camera->line[x] = abs(distance - FRAME_HEIGHT / 4) < 8 ? 0xCE79 : 0x3186;
  }
}

/* Returns the luma of ITU-R BT.601, from 0 to 1. */
static float convert_to_grey(uint16_t pixel) {
  return 0.299f / 31 * (float)(pixel >> 11) + 0.587f / 63 * (float)(pixel >> 5 & 63) + 0.114f / 31 * (float)(pixel & 31);
}

static int8_t quantize_value(float value) {
  long stored = lroundf(value / TVMGEN_DEFAULT_PICTURE_SCALE) + TVMGEN_DEFAULT_PICTURE_ZERO_POINT;
  return (int8_t)(stored < INT8_MIN ? INT8_MIN : stored > INT8_MAX ? INT8_MAX : stored);
}

/* Rows are requested in order, so each line of the frame is captured once. */
static int32_t read_rows(void* context, uint32_t first_row, uint32_t row_count, void* destination) {
  struct camera* camera = context;
  int8_t* output = destination;
  for (uint32_t row = first_row; row < first_row + row_count; ++row) {
    float sums[INPUT_WIDTH] = {0};
    int pixel_counts[INPUT_WIDTH] = {0};
    while (camera->next_line < (row + 1) * FRAME_HEIGHT / INPUT_HEIGHT) {
      capture_line(camera);
      for (int x = 0; x < FRAME_HEIGHT; ++x) {
        sums[x * INPUT_WIDTH / FRAME_HEIGHT] += convert_to_grey(camera->line[CROP_LEFT + x]);
        ++pixel_counts[x * INPUT_WIDTH / FRAME_HEIGHT];
      }
    }
    for (int x = 0; x < INPUT_WIDTH; ++x) *output++ = quantize_value(sums[x] / (float)pixel_counts[x]);
  }
  return 0;
}

int main(void) {
  static struct camera camera;
  struct tvmgen_default_outputs outputs = tvmgen_default_map_outputs(NULL);
  int status = tvmgen_default_run_streamed(read_rows, &camera, &outputs, NULL);
  if (status != 0) {
    printf("The run failed with %d\n", status);
    return EXIT_FAILURE;
  }

  const TVMGEN_DEFAULT_SCORES_TYPE* scores = outputs.scores;
  int best = 0;
  for (int i = 1; i < TVMGEN_DEFAULT_SCORES_SIZE; ++i) best = scores[i] > scores[best] ? i : best;
  printf("%s, from %u camera lines\n", classes[best], (unsigned)camera.next_line);
  return EXIT_SUCCESS;
}
