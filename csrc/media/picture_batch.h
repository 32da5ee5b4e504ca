// This file reads, decodes and resizes the ordinary pictures of a micro-batch without the GIL. Any other picture, and
// any failure, is left to Python, which tries again and says what is wrong.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <string>

#include "picture.h"

namespace mmdata {

// A FileRange says where a picture's bytes lie in a local file.
struct FileRange {
  std::string path;
  int64_t offset, size;
  // These are the file's size and its time of change, in nanoseconds, when it was indexed.
  std::optional<std::pair<int64_t, int64_t>> status;

  // Reads the range into the start of `bytes`. It returns false if that fails or the file has changed.
  bool read(std::string& bytes) const {
    if (size < 0 || size > INT32_MAX) return false;
    if (bytes.size() < size_t(size)) bytes.resize(size);
    const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    struct stat now;
    const bool whole = ::pread(file, bytes.data(), size, offset) == size && ::fstat(file, &now) == 0;
    ::close(file);
    if (!whole) return false;
#ifdef __APPLE__
    const timespec changed = now.st_mtimespec;
#else
    const timespec changed = now.st_mtim;
#endif
    const int64_t nanoseconds = changed.tv_sec * 1'000'000'000 + changed.tv_nsec;
    return !status || (status->first == now.st_size && status->second == nanoseconds);
  }
};

// A PictureBatch works through the pictures of one micro-batch.
class PictureBatch {
 public:
  struct Job {
    std::optional<FileRange> range;
    std::string_view bytes;  // the picture itself, if there is no range
    std::vector<Target> targets;
    // If these are not 0, the targets were chosen for an upright picture of this size, and fit no other.
    int64_t height, width;
  };
  std::vector<size_t> left_over;  // the indices of the jobs that are left to Python

  PictureBatch(const Decoders& decoders, const Fitting& fitting, bool fast, std::vector<Job> jobs)
      : decoders_(decoders), fitting_(fitting), fast_(fast), jobs_(std::move(jobs)) {}

  // Works on the next pictures, and returns whether all are done. It starts no further picture after `seconds`, so that
  // the caller can be cancelled.
  bool work(double seconds) {
    for (const double end = now() + seconds; next_ < jobs_.size();) {
      if (!attempt(jobs_[next_])) left_over.push_back(next_);
      ++next_;
      if (now() > end) break;
    }
    return next_ == jobs_.size();
  }

  // Returns the job whose file is being read, and for how many seconds it has been. Another thread calls this to report
  // a read that hangs.
  std::optional<std::pair<size_t, double>> reading() const {
    const size_t job = next_;
    const double since = reading_since_;
    if (since == 0 || job != next_) return {};
    return std::pair(job, now() - since);
  }

 private:
  static double now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  // Returns whether it has written the job's picture.
  bool attempt(const Job& job) {
    std::string_view bytes = job.bytes;
    if (job.range) {
      reading_since_ = now();
      const bool was_read = job.range->read(buffer_);
      reading_since_ = 0;
      if (!was_read) return false;
      bytes = {buffer_.data(), size_t(job.range->size)};
    }
    try {
      const Picture picture(decoders_, bytes);
      const Upright upright(picture.header, 1);
      if (job.height && (job.height != upright.down.length || job.width != upright.across.length)) return false;
      picture.fit(fitting_, fast_, job.targets);
      return true;
    } catch (const DecodeError&) {
      return false;
    }
  }

  const Decoders decoders_;
  const Fitting fitting_;
  const bool fast_;
  const std::vector<Job> jobs_;
  std::string buffer_;
  std::atomic<size_t> next_ = 0;
  std::atomic<double> reading_since_ = 0;
};

}  // namespace mmdata
