// Runs a launch on one host thread, with a fibre for each thread of a threadgroup.
//
// A thread runs until it must wait, and a SIMD group until all of it must. So threads drift as far apart as
// Metal's rules allow, and a missing barrier shows in one of the two orders.
#include "threads.h"

#include <setjmp.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

// swapcontext asks the kernel for the signal mask each time, so a context only starts a fibre. gcc's own jumps
// also pass the sanitizer by, which would forget the stack's bounds. With clang's own, the scheduler crashes.
#ifdef __clang__
#define OPAQUE [[gnu::noinline]]
using Registers = jmp_buf;
#define SAVE(registers) _setjmp(registers)
#define RESTORE(registers) _longjmp(registers, 1)
#else
#define OPAQUE [[gnu::noipa]]
using Registers = void* [5];
#define SAVE(registers) __builtin_setjmp(registers)
#define RESTORE(registers) __builtin_longjmp(registers, 1)
#endif

namespace simulator {
namespace {

constexpr unsigned kMostThreads = 1024, kMostShared = 256;
constexpr unsigned long kStackBytes = 256 << 10, kSharedBytes = 32 << 10;

enum class State { ready, in_simd_call, at_barrier, finished };

struct Fibre {
  Registers registers;
  char* stack;
  bool is_started;
  State state;
  unsigned line;
  Place place;
  unsigned char value[16];
};

Fibre fibres[kMostThreads];
Meeting meeting;
Registers scheduler;
Fibre* current;
Entry entry;
void* const* buffers;
void* shared[kMostShared];
unsigned shared_count;
unsigned long shared_bytes;

OPAQUE void jump(Registers to) { RESTORE(to); }

OPAQUE void pause(State state, unsigned line) {
  current->state = state;
  current->line = line;
  if (!SAVE(current->registers)) jump(scheduler);
}

void serve() {
  for (;;) {
    entry(current->place, buffers);
    pause(State::finished, 0);
  }
}

OPAQUE void start(Fibre& fibre) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = fibre.stack;
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve, 0);
  fibre.is_started = true;
  setcontext(&context);
}

OPAQUE void resume(Fibre& fibre) {
  current = &fibre;
  if (SAVE(scheduler)) return;
  current->is_started ? jump(current->registers) : start(*current);
}

unsigned in_order(unsigned number, unsigned count, const Launch& launch) {
  return launch.is_reversed ? count - 1 - number : number;
}

void run_simd_group(Fibre* lanes, unsigned count, const Launch& launch) {
  for (bool has_met = true; has_met;) {
    for (unsigned number = 0; number < count; ++number) {
      Fibre& fibre = lanes[in_order(number, count, launch)];
      if (fibre.state == State::ready) resume(fibre);
    }
    // Lanes that have branched apart meet separately, the earliest call in the source first.
    unsigned line = ~0u;
    for (unsigned lane = 0; lane < count; ++lane)
      if (lanes[lane].state == State::in_simd_call && lanes[lane].line < line) line = lanes[lane].line;
    meeting.present = 0;
    for (unsigned lane = 0; lane < count; ++lane) {
      if (lanes[lane].state != State::in_simd_call || lanes[lane].line != line) continue;
      memcpy(meeting.values[lane], lanes[lane].value, sizeof lanes->value);
      meeting.present |= 1u << lane;
      lanes[lane].state = State::ready;
    }
    has_met = meeting.present;
  }
}

const char* run_threadgroup(unsigned count, const Launch& launch) {
  const unsigned simd_groups = (count + kSimdWidth - 1) / kSimdWidth;
  shared_count = shared_bytes = 0;
  for (;;) {
    for (unsigned number = 0; number < simd_groups; ++number) {
      const unsigned first = in_order(number, simd_groups, launch) * kSimdWidth;
      run_simd_group(fibres + first, count - first < kSimdWidth ? count - first : kSimdWidth, launch);
    }
    if (shared_bytes > kSharedBytes) return "Threadgroup memory size exceeds the maximum allowed (32768)";
    for (unsigned index = 1; index < count; ++index)
      if (fibres[index].state != fibres->state || fibres[index].line != fibres->line)
        return "only some threads of a threadgroup reached a barrier";
    if (fibres->state == State::finished) return nullptr;
    for (unsigned index = 0; index < count; ++index) fibres[index].state = State::ready;
  }
}

// As with dispatchThreads, the threadgroups at the grid's far edges are smaller. Returns this one's threads.
unsigned place_threads(unsigned long group, const unsigned* groups, const Launch& launch) {
  Place place{};
  unsigned count = 1;
  for (int axis = 0; axis < 3; group /= groups[axis++]) {
    const unsigned position = group % groups[axis], size = launch.group_size[axis];
    const unsigned left = launch.threads[axis] - position * size;
    place.threadgroup_position_in_grid[axis] = position;
    place.threadgroups_per_grid[axis] = groups[axis];
    place.threads_per_grid[axis] = launch.threads[axis];
    count *= place.threads_per_threadgroup[axis] = left < size ? left : size;
  }
  *place.threads_per_simdgroup = kSimdWidth;
  *place.simdgroups_per_threadgroup = (count + kSimdWidth - 1) / kSimdWidth;
  unsigned* within = place.thread_position_in_threadgroup;
  for (unsigned index = 0; index < count; ++index) {
    for (int axis = 0; axis < 3; ++axis)
      place.thread_position_in_grid[axis] = place.threadgroup_position_in_grid[axis] * launch.group_size[axis] + within[axis];
    *place.thread_index_in_threadgroup = index;
    *place.thread_index_in_simdgroup = index % kSimdWidth;
    *place.simdgroup_index_in_threadgroup = index / kSimdWidth;
    fibres[index].place = place;
    fibres[index].state = State::ready;
    for (int axis = 0; axis < 3 && ++within[axis] == place.threads_per_threadgroup[axis]; ++axis) within[axis] = 0;
  }
  return count;
}

bool has_stacks(unsigned count) {
  for (unsigned index = 0; index < count; ++index) {
    if (fibres[index].stack) continue;
    void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (stack == MAP_FAILED) return false;
    fibres[index].stack = static_cast<char*>(stack);
  }
  return true;
}

}  // namespace

const Meeting& meet(const void* value, unsigned bytes, unsigned line) {
  memcpy(current->value, value, bytes);
  pause(State::in_simd_call, line);
  return meeting;
}

void wait_for_threadgroup(unsigned line) { pause(State::at_barrier, line); }

unsigned own_lane() { return *current->place.thread_index_in_simdgroup; }

void share(void* memory, unsigned long bytes) {
  for (unsigned index = 0; index < shared_count; ++index)
    if (shared[index] == memory) return;
  if (shared_count == kMostShared) return;
  shared[shared_count++] = memory;
  shared_bytes += bytes;
  memset(memory, 0xff, bytes);  // NaN in every type of float
}

}  // namespace simulator

extern "C" const char* run_kernel(unsigned number, void* const* bound, const simulator::Launch* launch) {
  using namespace simulator;
  entry = find_kernel(number);
  buffers = bound;
  unsigned groups[3];
  unsigned long total = 1;
  for (int axis = 0; axis < 3; ++axis)
    total *= groups[axis] = (launch->threads[axis] + (launch->group_size[axis] - 1ul)) / launch->group_size[axis];
  for (unsigned long done = 0; done < total && (!launch->most_groups || done < launch->most_groups); ++done) {
    const unsigned count = place_threads(launch->is_reversed ? total - 1 - done : done, groups, *launch);
    const char* error = has_stacks(count) ? run_threadgroup(count, *launch) : "no memory for the threads' stacks";
    if (!error) continue;
    for (Fibre& fibre : fibres) fibre.is_started = false;  // some are left in the middle of the kernel
    return error;
  }
  return nullptr;
}
