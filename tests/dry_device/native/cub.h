// The two classes of CUB that CuPy's reduction kernels use, for a block of one thread.
namespace cub {
enum { BLOCK_LOAD_DIRECT };

template <class T, int THREADS, int ITEMS, int> struct BlockLoad {
  struct TempStorage {};
  BlockLoad(TempStorage) {}
  template <class In> void Load(const In *from, T (&items)[ITEMS], int valid, T otherwise) {
    for (int i = 0; i < ITEMS; i++) items[i] = i < valid ? T(from[i]) : otherwise;
  }
};

template <class T, int THREADS> struct BlockReduce {
  struct TempStorage {};
  BlockReduce(TempStorage) {}
  // In pairs, so that rounding errors grow as slowly as on a card.
  template <int ITEMS, class Operation> T Reduce(T (&items)[ITEMS], Operation combine) {
    for (int left = ITEMS; left > 1; left -= left / 2)
      for (int i = 0; i < left / 2; i++) items[i] = combine(items[i], items[i + left - left / 2]);
    return items[0];
  }
};
}  // namespace cub
