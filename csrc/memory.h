// This file has the pool of buffers behind the arrays that we give to Python.
#pragma once

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

namespace mmdata {

// The Pool keeps freed buffers for the next batch, because faulting in fresh pages costs more than writing a batch
// does. A buffer comes back only when its last array is gone, so one that is in use is never overwritten.
class Pool {
 public:
  // Returns the pool. It is never destroyed, because arrays may outlive static objects at exit.
  static Pool& instance() {
    static Pool* pool = new Pool;
    return *pool;
  }

  // Returns a buffer of at least `bytes` bytes. Capacities are powers of two, so that similar sizes share buffers.
  void* take(size_t bytes) {
    size_t capacity = 1024;
    while (capacity < bytes) capacity *= 2;
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
    capacity = bytes;  // spare room would hide an overrun from AddressSanitizer
#endif
    {
      std::lock_guard lock(mutex_);
      // The newest buffer is tried first, since it may still be in the cache.
      for (size_t i = idle_.size(); i-- > 0;) {
        void* data = idle_[i];
        if (capacity_of(data) != capacity) continue;
        idle_.erase(idle_.begin() + i);
        idle_bytes_ -= capacity;
        return data;
      }
    }
    void* allocated;
    if (::posix_memalign(&allocated, kHeader, kHeader + capacity) != 0) throw std::bad_alloc();
    char* block = static_cast<char*>(allocated);
#ifdef MADV_HUGEPAGE
    // A large buffer causes far fewer page faults if it has huge pages.
    if (const uintptr_t huge = 2 << 20; capacity >= 4 * huge)
      ::madvise(reinterpret_cast<void*>(uintptr_t(block) / huge * huge + huge), capacity - huge, MADV_HUGEPAGE);
#endif
    capacity_of(block + kHeader) = capacity;
    return block + kHeader;
  }

  // Takes a buffer back, and frees the oldest ones if too many are idle.
  void give_back(void* data) noexcept {
    std::lock_guard lock(mutex_);
    idle_.push_back(data);
    // The limit grows with the largest recent buffer, so that a batch of large pictures is kept too. It then decays.
    largest_ = std::max(capacity_of(data), largest_ - largest_ / 256);
    idle_bytes_ += capacity_of(data);
    while (idle_.size() > kMaxIdle || idle_bytes_ > kMaxIdleBytes + 2 * largest_) {
      idle_bytes_ -= capacity_of(idle_.front());
      std::free(static_cast<char*>(idle_.front()) - kHeader);
      idle_.erase(idle_.begin());
    }
  }

 private:
  static constexpr size_t kHeader = 64, kMaxIdle = 256, kMaxIdleBytes = size_t(64) << 20;

  Pool() {
    idle_.reserve(kMaxIdle + 1);
    // A DataLoader worker must not be forked with the lock held by a thread that it will not have.
    auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  // Returns a buffer's capacity, which is stored in a header before its data.
  static size_t& capacity_of(void* data) { return *reinterpret_cast<size_t*>(static_cast<char*>(data) - kHeader); }

  std::mutex mutex_;
  std::vector<void*> idle_;
  size_t idle_bytes_ = 0, largest_ = 0;
};

// GiveBack is the deleter of a Pooled.
struct GiveBack {
  void operator()(void* data) const noexcept { Pool::instance().give_back(data); }
};
// A Pooled owns a buffer of the pool, and gives it back unless `release` has been called.
struct Pooled : std::unique_ptr<void, GiveBack> {
  Pooled() = default;
  explicit Pooled(size_t bytes) : unique_ptr(Pool::instance().take(bytes)) {}
};

}  // namespace mmdata
