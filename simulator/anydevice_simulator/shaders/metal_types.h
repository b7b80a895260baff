// Metal's scalar and vector types, with no conversion that Metal lacks.
//
// An operand may be volatile, since that is how the check of address spaces marks one.
#pragma once

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t;

namespace metal {

template <class A, class B> constexpr bool is_same_v = false;
template <class A> constexpr bool is_same_v<A, A> = true;
template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool Condition, class T = void> using enable_if_t = typename enable_if<Condition, T>::type;

}  // namespace metal

template <class To, class From> inline To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type cannot change the size");
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

namespace simulator {

template <class T> struct Exactly { using type = T; };
template <class T> using Same = typename Exactly<T>::type;
template <class T> using IfBuiltIn = metal::enable_if_t<!__is_class(T), decltype(float(T()))>;

// Both round to the nearest, and to the even on a tie.
inline ushort to_half(float value) {
  const uint bits = as_type<uint>(value), size = bits & 0x7fffffff, sign = bits >> 16 & 0x8000;
  if (size >= 0x47800000) return sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00);
  if (size < 0x38800000) return sign | (as_type<uint>(as_type<float>(size) + 0.5f) - 0x3f000000);
  return sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
}

inline ushort to_bfloat(float value) {
  const uint bits = as_type<uint>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_half(uint bits) {
  const uint size = (bits & 0x7fff) << 13, sign = (bits & 0x8000) << 16;
  if (size >= 0x0f800000) return as_type<float>(sign | size | 0x7f800000);
  if (size >= 0x00800000) return as_type<float>(sign | (size + 0x38000000));
  return as_type<float>(sign | as_type<uint>(float(bits & 0x3ff) * (1.0f / (1 << 24))));
}

}  // namespace simulator

struct bfloat;

struct half {
  ushort bits;
  half() = default;
  template <class T, class = simulator::IfBuiltIn<T>> half(T value) : bits(simulator::to_half(float(value))) {}
  explicit half(bfloat value);
  operator float() const { return simulator::from_half(bits); }
  operator float() const volatile { return simulator::from_half(bits); }
};

// Nothing becomes a bfloat without a cast.
struct bfloat {
  ushort bits;
  bfloat() = default;
  explicit bfloat(float value) : bits(simulator::to_bfloat(value)) {}
  operator float() const { return as_type<float>(uint(bits) << 16); }
  operator float() const volatile { return as_type<float>(uint(bits) << 16); }
};

inline half::half(bfloat value) : half(float(value)) {}

#define SIMULATOR_ROUNDED(op) \
  template <class T, class = metal::enable_if_t<metal::is_same_v<T, half> || metal::is_same_v<T, bfloat>>> \
  T operator op(T a, T b) { return T(float(a) op float(b)); } \
  inline half& operator op##=(half& a, float b) { return a = half(float(a) op b); } \
  inline bfloat& operator op##=(bfloat& a, bfloat b) { return a = a op b; }
SIMULATOR_ROUNDED(+) SIMULATOR_ROUNDED(-) SIMULATOR_ROUNDED(*) SIMULATOR_ROUNDED(/)

namespace simulator {

template <class T, int N> struct Components;
template <class T> struct Components<T, 2> { T x, y; };
template <class T> struct Components<T, 3> { T x, y, z; };
template <class T> struct Components<T, 4> { T x, y, z, w; };

}  // namespace simulator

namespace metal {

template <class T, int N> struct packed_vec : simulator::Components<T, N> {
  T& operator[](int index) { return (&this->x)[index]; }
  T operator[](int index) const { return (&this->x)[index]; }
};

template <class T, int N> struct alignas(sizeof(T) * (N + N % 2)) vec : simulator::Components<T, N> {
  vec() = default;
  vec(T all) { for (int i = 0; i < N; ++i) (*this)[i] = all; }
  template <class... Each, class = enable_if_t<sizeof...(Each) == N>>
  vec(Each... each) : simulator::Components<T, N>{T(each)...} {}
  template <class U> explicit vec(const volatile vec<U, N>& other) {
    for (int i = 0; i < N; ++i) (*this)[i] = T(const_cast<const vec<U, N>&>(other)[i]);
  }
  template <class U> explicit vec(const vec<U, N>& other) { for (int i = 0; i < N; ++i) (*this)[i] = T(other[i]); }
  vec(const volatile packed_vec<T, N>& other) : vec(const_cast<const packed_vec<T, N>&>(other)) {}
  vec(const packed_vec<T, N>& other) { for (int i = 0; i < N; ++i) (*this)[i] = other[i]; }
  T& operator[](int index) { return (&this->x)[checked(index)]; }
  T operator[](int index) const { return (&this->x)[checked(index)]; }

 private:
  static int checked(int index) {
#ifdef SIMULATOR_SANITIZES
    if (index < 0 || index >= N) __builtin_trap();
#endif
    return index;
  }
};

#define SIMULATOR_ELEMENTWISE(op) \
  template <class T, int N> vec<T, N> operator op(vec<T, N> a, vec<T, N> b) { \
    for (int i = 0; i < N; ++i) a[i] = T(a[i] op b[i]); \
    return a; \
  } \
  template <class T, int N> vec<T, N> operator op(vec<T, N> a, simulator::Same<T> b) { return a op vec<T, N>(b); } \
  template <class T, int N> vec<T, N> operator op(simulator::Same<T> a, vec<T, N> b) { return vec<T, N>(a) op b; } \
  template <class T, int N, class U> vec<T, N>& operator op##=(vec<T, N>& a, U b) { return a = a op b; }
SIMULATOR_ELEMENTWISE(+) SIMULATOR_ELEMENTWISE(-) SIMULATOR_ELEMENTWISE(*) SIMULATOR_ELEMENTWISE(/)
SIMULATOR_ELEMENTWISE(%) SIMULATOR_ELEMENTWISE(&) SIMULATOR_ELEMENTWISE(|) SIMULATOR_ELEMENTWISE(^)
SIMULATOR_ELEMENTWISE(<<) SIMULATOR_ELEMENTWISE(>>)

}  // namespace metal

#define SIMULATOR_VECTORS_OF(T, N) using T##N = metal::vec<T, N>; using packed_##T##N = metal::packed_vec<T, N>;
#define SIMULATOR_VECTORS(T) SIMULATOR_VECTORS_OF(T, 2) SIMULATOR_VECTORS_OF(T, 3) SIMULATOR_VECTORS_OF(T, 4)
SIMULATOR_VECTORS(char) SIMULATOR_VECTORS(uchar) SIMULATOR_VECTORS(short) SIMULATOR_VECTORS(ushort)
SIMULATOR_VECTORS(int) SIMULATOR_VECTORS(uint) SIMULATOR_VECTORS(long) SIMULATOR_VECTORS(ulong)
SIMULATOR_VECTORS(half) SIMULATOR_VECTORS(bfloat) SIMULATOR_VECTORS(float)
