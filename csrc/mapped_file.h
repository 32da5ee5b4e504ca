// This file maps files read-only. The mappings hold no file descriptor, are bounded in number, and notice when their
// files change.
//
// A file keeps its range of addresses for as long as it is open, so pointers into it stay valid. But it is mapped there
// only while it is in use. The kernel merges the empty reservations of the other files, so those do not count against
// vm.max_map_count.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

namespace mmdata {

// This exception reaches Python as the package's DataError.
struct DataError : std::runtime_error {
  using runtime_error::runtime_error;
};

// A MappedFile is one open file, which all the streams of a process share.
class MappedFile : public std::enable_shared_from_this<MappedFile> {
 public:
  // No file is unmapped while a Reading exists. Code that reads through a pointer into a file must make one, and must
  // call `use` on that file first.
  class Reading {
   public:
    Reading() : faults_(all().faults) {
      make_room();
      lock_ = std::shared_lock(all().readers);
    }

    // Maps a file if it is not mapped, and throws DataError if it has changed. It checks at most once a second.
    void use(MappedFile* file) const {
      if (file && file->due_.load(std::memory_order_acquire) <= now_) file->refresh(now_);
    }

    // Returns whether any read has hit a SIGBUS since this Reading began. If so, some reads gave zeros, and `use` now
    // throws for their files.
    bool met_fault() const { return all().faults != faults_; }

   private:
    const uint64_t faults_;
    const int64_t now_ = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
    std::shared_lock<std::shared_mutex> lock_;
  };

  // A Pin keeps a file mapped, for an array that Python may read at any time.
  struct Pin {
    const std::shared_ptr<MappedFile> file;

    explicit Pin(const std::string& path) : file(open(path)) {
      const Reading reading;
      reading.use(file.get());
      ++file->pins_;
    }
    Pin(const Pin&) = delete;
    ~Pin() { --file->pins_; }
  };

  const std::string path;
  const size_t size;
  char* const data;

  MappedFile(const std::string& path, const struct stat& status)
      : path(path), size(status.st_size), data(reserve(nullptr, size, PROT_NONE)), status_(status) {
    if (data == MAP_FAILED) throw std::system_error(errno, std::generic_category(), path);
  }

  ~MappedFile() {
    const std::lock_guard lock(all().mutex);
    all().by_address.erase(data);
    if (const auto named = all().by_path.find(path); named != all().by_path.end() && named->second.expired())
      all().by_path.erase(named);
    all().mapped -= mapped_;
    ::munmap(data, std::max<size_t>(size, 1));
  }

  // Returns the file in which an address lies, or null if it lies in other memory. The file must be pinned.
  static std::shared_ptr<MappedFile> holding(const void* address) {
    const std::lock_guard lock(all().mutex);
    MappedFile* file = find(address);
    return file ? file->weak_from_this().lock() : nullptr;
  }

  // Returns whether an array or a Shard of this process still refers to the file at a path.
  static bool is_open(const std::string& path) {
    const std::lock_guard lock(all().mutex);
    return all().by_path.count(path);
  }

  // Stops the kernel from reading ahead in a part of the file, now and whenever the file is mapped again.
  void expect_random_reads(const void* first, size_t bytes) {
    const std::lock_guard lock(all().mutex);
    random_ = {page_of(first), static_cast<const char*>(first) + bytes - page_of(first)};
    ::madvise(random_.first, random_.second, MADV_RANDOM);
  }

 private:
  static constexpr int64_t kCheckNanoseconds = 1'000'000'000;

  // Returns how many files may be mapped at once. Each takes up to three of the mappings that Linux allows a process.
  static size_t default_max_mapped() {
    static const size_t count = [] {
      size_t allowed = 65530;
      std::ifstream("/proc/sys/vm/max_map_count") >> allowed;
      return allowed / 4;
    }();
    return count;
  }

  // All holds the state that the files of a process share.
  struct All {
    std::mutex mutex;
    std::shared_mutex readers;
    std::map<const char*, MappedFile*> by_address;
    std::map<std::string, std::weak_ptr<MappedFile>> by_path;
    std::atomic<size_t> mapped = 0, max_mapped = 0;
    std::atomic<uint64_t> faults = 0;
    struct sigaction earlier = {};  // the handler of SIGBUS that ours has replaced
  };

  static All& all() {
    // It is never destroyed, because arrays may outlive the module. The locks are made safe for a fork.
    static All* const instance = [] {
      ::pthread_atfork([] { all().mutex.lock(); }, [] { all().mutex.unlock(); },
                       [] { all().mutex.unlock(), new (&all().readers) std::shared_mutex; });
      return new All;
    }();
    return *instance;
  }

  static char* page_of(const void* address) {
    return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) & -uintptr_t(::getpagesize()));
  }

  // Maps anonymous memory at `at`, or anywhere if that is null. With PROT_NONE, this only reserves the addresses.
  static char* reserve(char* at, size_t bytes, int protection) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
    return static_cast<char*>(::mmap(at, std::max<size_t>(bytes, 1), protection, flags, -1, 0));
  }

  static MappedFile* find(const void* address) {
    const auto after = all().by_address.upper_bound(static_cast<const char*>(address));
    MappedFile* file = after == all().by_address.begin() ? nullptr : std::prev(after)->second;
    return file && address < file->data + file->size ? file : nullptr;
  }

  // Returns the file at a path. It is shared with earlier callers, unless it has changed since they opened it.
  static std::shared_ptr<MappedFile> open(const std::string& path) {
    struct stat status;
    if (::stat(path.c_str(), &status) != 0) throw std::system_error(errno, std::generic_category(), path);
    const char* limit = std::getenv("MMDATA_MAPPED_FILES");
    all().max_mapped = limit && std::atol(limit) > 0 ? std::atol(limit) : default_max_mapped();
    std::shared_ptr<MappedFile> known, made = std::make_shared<MappedFile>(path, status);
    // The lock is declared last, so that it is released before either file's destructor takes it.
    const std::lock_guard lock(all().mutex);
    known = all().by_path[path].lock();
    if (known && !known->faulted_ && known->is_unchanged(status) && known->status_.st_ino == status.st_ino)
      return known;
    all().by_path[path] = made;
    all().by_address[made->data] = made.get();
    return made;
  }

  // Unmaps the files that were used longest ago, if too many are mapped. It waits for the other readers only when there
  // are far too many.
  static void make_room() {
    if (all().mapped <= all().max_mapped) return;
    std::unique_lock alone(all().readers, std::try_to_lock);
    if (!alone && all().mapped <= all().max_mapped * 9 / 8) return;
    if (!alone) alone.lock();
    const std::lock_guard lock(all().mutex);
    std::vector<std::pair<int64_t, MappedFile*>> idle;
    for (const auto& [_, file] : all().by_address)
      if (file->mapped_ && !file->pins_) idle.emplace_back(file->due_, file);
    std::sort(idle.begin(), idle.end());
    for (const auto& [_, file] : idle) {
      if (all().mapped <= all().max_mapped * 3 / 4 || reserve(file->data, file->size, PROT_NONE) == MAP_FAILED) break;
      file->due_ = 0, file->mapped_ = false, --all().mapped;
    }
  }

  // Handles the SIGBUS that comes from reading past the end of a file that was cut short. The read then gets zeros, and
  // its reader gets an error at its next check. The faulting thread cannot be holding the mutex, because no file is
  // read under it. Any other SIGBUS goes to the earlier handler.
  static void on_bus_error(int, siginfo_t* info, void*) {
    const std::lock_guard lock(all().mutex);
    if (MappedFile* file = info->si_code > 0 ? find(info->si_addr) : nullptr) {
      file->faulted_ = true, file->due_ = 0, ++all().faults;
      char* page = page_of(info->si_addr);
      if (reserve(page, file->data + file->size - page, PROT_READ) != MAP_FAILED) return;
    }
    ::sigaction(SIGBUS, &all().earlier, nullptr);
    all().earlier = {};  // that handler might pass the signal back to us
    ::raise(SIGBUS);
  }

  // Installs our handler. This is done repeatedly, because a DataLoader's workers put their own handler in its place.
  static void handle_bus_errors() {
    struct sigaction ours = {}, found;
    ours.sa_sigaction = on_bus_error, ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
    if (::sigaction(SIGBUS, &ours, &found) == 0 && found.sa_sigaction != on_bus_error) all().earlier = found;
  }

  // Returns whether the file still has the size and the time of change that it had when it was opened.
  bool is_unchanged(const struct stat& now) const {
    return now.st_size == status_.st_size && now.st_mtim.tv_sec == status_.st_mtim.tv_sec &&
           now.st_mtim.tv_nsec == status_.st_mtim.tv_nsec;
  }

  [[noreturn]] void fail(const std::string& cause) {
    due_ = 0;
    throw DataError(path + " " + cause + " while the run was reading it. Restore it, and start again.");
  }

  [[noreturn]] void fail(int code) { fail("became unreadable (" + std::generic_category().message(code) + ")"); }

  // Checks that the file is unchanged, and maps it if it is not mapped.
  void refresh(int64_t now) {
    struct stat status;
    const bool was_mapped = mapped_;
    const int file = was_mapped ? -1 : ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
    const std::shared_ptr<void> closer(nullptr, [file](void*) { file < 0 || ::close(file); });
    if (was_mapped ? ::stat(path.c_str(), &status) != 0 : file < 0 || ::fstat(file, &status) != 0) {
      if (!was_mapped || errno == ENOENT || errno == ESTALE) fail(errno);
    } else if (!is_unchanged(status)) {
      fail(status.st_size < status_.st_size ? "was cut short or replaced" : "was changed");
    }
    const std::lock_guard lock(all().mutex);
    handle_bus_errors();
    if (faulted_) fail("was cut short or became unreadable");
    if (!mapped_ && size) {
      if (::mmap(data, size, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED) fail(errno);
      if (random_.second) ::madvise(random_.first, random_.second, MADV_RANDOM);
      mapped_ = true, ++all().mapped;
    }
    due_ = now + kCheckNanoseconds;
  }

  const struct stat status_;
  std::atomic<int64_t> due_ = 0;  // the time of the next check, or 0 if one is needed before any read
  std::atomic<int> pins_ = 0;
  std::atomic<bool> mapped_ = false;
  bool faulted_ = false;
  std::pair<char*, size_t> random_;  // the part that is read at random
};

}  // namespace mmdata
