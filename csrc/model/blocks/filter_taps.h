#pragma once

#include "model/blocks/filter.h"

namespace tsllm {

// A filter whose weights are tap(channel, age), where the age of a token's own input is 0.
template <class F> Filter filter_with_taps(Context& c, int channels, int width, const F& tap) {
  require(width > 0 && width <= 64 && channels <= 1 << 24, "a filter has 1 to 64 taps on at most 2^24 channels");
  std::vector<float> taps(size_t(channels) * width);
  for (int channel = 0; channel < channels; channel++)
    for (int age = 0; age < width; age++)
      taps[size_t(channel) * width + width - 1 - age] = tap(channel, age);
  tsllm_filter filter = {};
  filter.taps = {taps.data(), int(taps.size())};
  filter.width = width;
  return Filter(c, filter, channels);
}

} // namespace tsllm
