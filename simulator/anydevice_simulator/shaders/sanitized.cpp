// One launch as a program of its own, since the address sanitizer must be loaded before all else.
//
// It reads a launch and its memory from stdin, and writes the memory to stdout. Each piece of memory is
// allocated with its exact size.
#include <stdio.h>
#include <stdlib.h>

#include "threads.h"

namespace {

void read(void* into, unsigned long bytes) {
  if (fread(into, 1, bytes, stdin) != bytes) abort();
}

unsigned long read_number() {
  unsigned long number;
  read(&number, sizeof number);
  return number;
}

constexpr unsigned kMostBuffers = 31;

}  // namespace

int main() {
  simulator::Launch launch;
  read(&launch, sizeof launch);
  const unsigned long kernel = read_number(), pieces = read_number(), count = read_number();
  char* memory[kMostBuffers];
  unsigned long sizes[kMostBuffers];
  for (unsigned piece = 0; piece < pieces; ++piece) {
    memory[piece] = static_cast<char*>(malloc(sizes[piece] = read_number()));
    read(memory[piece], sizes[piece]);
  }
  void* buffers[kMostBuffers];
  for (unsigned index = 0; index < count; ++index) {
    char* start = memory[read_number()];
    buffers[index] = start + read_number();
  }
  if (const char* error = run_kernel(kernel, buffers, &launch)) {
    fputs(error, stderr);
    return 1;
  }
  for (unsigned piece = 0; piece < pieces; ++piece) fwrite(memory[piece], 1, sizes[piece], stdout);
}
