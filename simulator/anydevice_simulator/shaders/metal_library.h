// The part of Metal's standard library that is simulated. A shader that uses more does not compile.
#pragma once

#include "metal_types.h"
#include "threads.h"

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

namespace metal {

// As in Metal, operands of different types are refused, and there is no arithmetic function for bfloat.
template <class T> using Number = enable_if_t<!is_same_v<T, bfloat>, T>;
template <class T> using Real = enable_if_t<is_same_v<T, float> || is_same_v<T, half>, T>;

template <class T> Number<T> min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> Number<T> max(T a, T b) { return a < b || a != a ? b : a; }
template <class T> Number<T> clamp(T value, T low, T high) { return min(max(value, low), high); }
template <class T> Number<T> abs(T value) { return value < 0 ? T(-value) : value; }
template <class T> T select(T otherwise, T chosen, bool condition) { return condition ? chosen : otherwise; }
template <class T> Real<T> fma(T a, T b, T c) { return float(a) * float(b) + float(c); }
inline bool isnan(float value) { return value != value; }
inline bool isinf(float value) { return __builtin_isinf(value); }
inline uint ctz(uint bits) { return bits ? __builtin_ctz(bits) : 32; }
inline uint clz(uint bits) { return bits ? __builtin_clz(bits) : 32; }
inline uint popcount(uint bits) { return __builtin_popcount(bits); }

template <class T, int N> Real<T> dot(vec<T, N> a, vec<T, N> b) {
  T sum = 0;
  for (int i = 0; i < N; ++i) sum += a[i] * b[i];
  return sum;
}

#define SIMULATOR_FUNCTION(name) \
  template <class T> Real<T> name(T value) { return __builtin_##name##f(value); } \
  namespace fast { using metal::name; } \
  namespace precise { using metal::name; }
SIMULATOR_FUNCTION(exp) SIMULATOR_FUNCTION(exp2) SIMULATOR_FUNCTION(log) SIMULATOR_FUNCTION(log2)
SIMULATOR_FUNCTION(sin) SIMULATOR_FUNCTION(cos) SIMULATOR_FUNCTION(tanh) SIMULATOR_FUNCTION(sqrt)
SIMULATOR_FUNCTION(floor) SIMULATOR_FUNCTION(ceil) SIMULATOR_FUNCTION(rint) SIMULATOR_FUNCTION(fabs)

template <class T, size_t N> struct array {
  T elements[N];
  T& operator[](size_t index) { return elements[index]; }
  const T& operator[](size_t index) const { return elements[index]; }
};

enum class mem_flags { mem_none, mem_device, mem_threadgroup };

inline void threadgroup_barrier(mem_flags, uint line = __builtin_LINE()) { simulator::wait_for_threadgroup(line); }
inline void simdgroup_barrier(mem_flags, uint line = __builtin_LINE()) { simulator::meet(&line, 0, line); }

// The SIMD functions take neither bfloat nor 64 bits.
template <class T> using Shared = enable_if_t<!is_same_v<T, long> && !is_same_v<T, ulong>, Number<T>>;

}  // namespace metal

namespace simulator {

// A lane that is not there gives rubbish.
template <class T> T brought(const Meeting& meeting, uint lane) {
  T value;
  if (lane < kSimdWidth && meeting.present >> lane & 1) __builtin_memcpy(static_cast<void*>(&value), meeting.values[lane], sizeof value);
  else __builtin_memset(static_cast<void*>(&value), 0xff, sizeof value);
  return value;
}

template <class T> T from_lane(T value, uint lane, uint line) { return brought<T>(meet(&value, sizeof value, line), lane); }

template <class T, class Combine> T reduce(T value, uint line, Combine combine) {
  const Meeting& meeting = meet(&value, sizeof value, line);
  value = brought<T>(meeting, __builtin_ctz(meeting.present));
  for (uint rest = meeting.present; rest &= rest - 1;) value = combine(value, brought<T>(meeting, __builtin_ctz(rest)));
  return value;
}

// A kernel's parameter, from the buffer that is bound to it or from the thread's place.
template <class T> struct Parameter {
  template <int N> static T from(const uint (&place)[N]) {
    static_assert(metal::is_same_v<const T, const uint> || metal::is_same_v<const T, const ushort>, "a position is unsigned");
    return T(place[0]);
  }
};
template <class T> struct Parameter<const T> : Parameter<T> {};
template <class T, int N> struct Parameter<metal::vec<T, N>> {
  static metal::vec<T, N> from(const uint (&place)[3]) {
    metal::vec<T, N> result;
    for (int axis = 0; axis < N; ++axis) result[axis] = Parameter<T>::template from<1>({place[axis]});
    return result;
  }
};
template <class T> struct Parameter<T*> { static T* from(void* buffer) { return static_cast<T*>(buffer); } };
template <class T> struct Parameter<T&> { static T& from(void* buffer) { return *static_cast<T*>(buffer); } };

}  // namespace simulator

namespace metal {

#define SIMULATOR_REDUCTION(name, combined) \
  template <class T> Shared<T> name(T value, uint line = __builtin_LINE()) { \
    return simulator::reduce(value, line, [](T a, T b) { return T(combined); }); \
  }
SIMULATOR_REDUCTION(simd_sum, a + b) SIMULATOR_REDUCTION(simd_max, max(a, b)) SIMULATOR_REDUCTION(simd_min, min(a, b))

#define SIMULATOR_SHUFFLE(name, source) \
  template <class T> Shared<T> name(T value, ushort by, uint line = __builtin_LINE()) { \
    const uint lane = simulator::own_lane(); \
    return simulator::from_lane(value, source, line); \
  }
SIMULATOR_SHUFFLE(simd_shuffle, by) SIMULATOR_SHUFFLE(simd_broadcast, by) SIMULATOR_SHUFFLE(simd_shuffle_xor, lane ^ by)
SIMULATOR_SHUFFLE(simd_shuffle_down, lane + by < simulator::kSimdWidth ? lane + by : lane)
SIMULATOR_SHUFFLE(simd_shuffle_up, lane >= by ? lane - by : lane)

}  // namespace metal
