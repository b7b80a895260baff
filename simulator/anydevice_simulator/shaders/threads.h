// What a compiled shader and the scheduler know of each other. It includes nothing, so shaders compile quickly.
#pragma once

namespace simulator {

constexpr unsigned kSimdWidth = 32;

// A thread's place in the launch, under the names of Metal's attributes.
struct Place {
  unsigned thread_position_in_grid[3], thread_position_in_threadgroup[3], threadgroup_position_in_grid[3];
  unsigned threads_per_grid[3], threads_per_threadgroup[3], threadgroups_per_grid[3];
  unsigned thread_index_in_threadgroup[1], thread_index_in_simdgroup[1], simdgroup_index_in_threadgroup[1];
  unsigned threads_per_simdgroup[1], simdgroups_per_threadgroup[1];
};

using Entry = void (*)(const Place&, void* const* buffers);

struct Launch {
  unsigned threads[3], group_size[3];
  unsigned is_reversed;
  // If it is not 0, the launch stops after this many threadgroups.
  unsigned most_groups;
};

// What the lanes that have met at one call brought to it.
struct Meeting {
  unsigned present;
  alignas(16) unsigned char values[kSimdWidth][16];
};

// Waits for the other lanes of the SIMD group. The answer holds until this thread's next call.
const Meeting& meet(const void* value, unsigned bytes, unsigned line);
void wait_for_threadgroup(unsigned line);
unsigned own_lane();
// Declares threadgroup memory, which holds rubbish when a threadgroup starts.
void share(void* memory, unsigned long bytes);

}  // namespace simulator

// The shader defines the first. The second returns an error, or null.
extern "C" simulator::Entry find_kernel(unsigned number);
extern "C" [[gnu::visibility("default")]] const char* run_kernel(
    unsigned number, void* const* buffers, const simulator::Launch* launch);
