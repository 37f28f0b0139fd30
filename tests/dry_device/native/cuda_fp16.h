// CUDA's half precision, on which CuPy builds its float16.
struct __half_raw { unsigned short x; };
struct half {
  _Float16 value;
  half() = default;
  half(__half_raw bits) : value(__builtin_bit_cast(_Float16, bits)) {}
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>> half(T x) : value(x) {}
  operator float() const { return value; }
  operator __half_raw() const { return __builtin_bit_cast(__half_raw, value); }
};
inline unsigned short __half_as_ushort(half x) { return __half_raw(x).x; }
inline half __ushort_as_half(unsigned short bits) { return __half_raw{bits}; }
