// This is Pillow's resize in 8 bits, bit for bit, arranged so that the compiler can vectorise it.
// A pixel has four bytes, as in Pillow, and the last is unused.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { FRACTION_BITS = 22, GROUP_PIXELS = 8, GROUP_BYTES = 4 * GROUP_PIXELS };

typedef int32_t Sums __attribute__((vector_size(32)));

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Filter a group of pixels along an axis that has `stride` bytes between its `old_length` places.
// The filter is the first place that it reads, and then `num_taps` weights.
static inline void filter_group(const uint8_t *in, int64_t stride, int64_t old_length, const int32_t *filter,
                                int64_t num_taps, uint32_t *out) {
    // Each channel is summed apart, so that a pixel keeps its lane and nothing needs shuffling.
    Sums sums[3];
    for (int channel = 0; channel < 3; channel++) sums[channel] = (Sums){0} + (1 << (FRACTION_BITS - 1));
    in += filter[0] * stride;
    num_taps = least(num_taps, old_length - filter[0]);
    for (int64_t tap = 0; tap < num_taps; tap++) {
        Sums pixels;
        memcpy(&pixels, in + tap * stride, GROUP_BYTES);
        for (int channel = 0; channel < 3; channel++) sums[channel] += (pixels >> 8 * channel & 255) * filter[1 + tap];
    }
    Sums pixels = {0};
    for (int channel = 0; channel < 3; channel++) {
        Sums level = sums[channel] >> FRACTION_BITS;
        pixels |= (((level & (level > 0)) | (level > 255)) & 255) << 8 * channel;  // A true comparison is all ones.
    }
    memcpy(out, &pixels, GROUP_BYTES);
}

// Resize [height, old_width] pixels into rows of `out` that are `out_width` apart. Return 1 if memory is short.
int64_t resize_rows(const uint32_t *in, uint32_t *out, const int32_t *filters, int64_t num_taps, int64_t height,
                    int64_t old_width, int64_t new_width, int64_t out_width) {
    // A group of rows is interleaved, so that the pixels of one column lie together.
    uint32_t *columns = malloc(old_width * GROUP_BYTES);
    if (!columns) return 1;
    for (int64_t top = 0; top < height; top += GROUP_PIXELS) {
        const uint32_t *rows[GROUP_PIXELS];
        for (int row = 0; row < GROUP_PIXELS; row++) rows[row] = in + least(top + row, height - 1) * old_width;
        for (int64_t x = 0; x < old_width; x++)
            for (int row = 0; row < GROUP_PIXELS; row++) columns[x * GROUP_PIXELS + row] = rows[row][x];
        for (int64_t x = 0; x < new_width; x++) {
            uint32_t group[GROUP_PIXELS];
            filter_group((uint8_t *)columns, GROUP_BYTES, old_width, filters + x * (1 + num_taps), num_taps, group);
            for (int row = 0; row < least(GROUP_PIXELS, height - top); row++)
                out[(top + row) * out_width + x] = group[row];
        }
    }
    free(columns);
    return 0;
}

// Resize [old_height, width] pixels into [new_height, width]. The width is a multiple of GROUP_PIXELS.
int64_t resize_columns(const uint32_t *in, uint32_t *out, const int32_t *filters, int64_t num_taps, int64_t width,
                       int64_t old_height, int64_t new_height) {
    for (int64_t y = 0; y < new_height; y++)
        for (int64_t x = 0; x < width; x += GROUP_PIXELS)
            filter_group((const uint8_t *)(in + x), 4 * width, old_height, filters + y * (1 + num_taps), num_taps,
                         out + y * width + x);
    return 0;
}
