// This file decodes only the part of a JPEG that the resized picture needs.
#pragma once

#include "huffman.h"
#include "libjpeg.h"
#include "window.h"

namespace mmdata {

// A JpegRows decodes a window of a JPEG, which it may shrink. window.h describes its members.
class JpegRows {
 public:
  int64_t lead, width;

  // If there is a `scan`, it decodes the coefficients in the library's place, and the library does all the rest.
  JpegRows(const libjpeg::Library& library, std::string_view bytes, ImageHeader stored, int64_t shrink, Window window,
           huffman::Scan* scan)
      : library_(library), decoder_(library) {
    jpeg_decompress_struct& state = decoder_.state;
    decoder_.call(library.mem_src, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    decoder_.call(library.read_header, 1);
    state.out_color_space = JCS_EXT_RGBX;
    state.scale_num = 1, state.scale_denom = shrink;
    // Leaving columns out could change the others in two cases. A progressive picture may be smoothed with distant
    // blocks, and libjpeg-turbo 2 miscounts the columns of some pictures that it shrinks.
    const bool whole_rows = shrink > 1 || decoder_.call(library.has_multiple_scans);
    decoder_.call(library.start);
    if (state.output_height != Side{stored.height, shrink}.pixels() ||
        state.output_width != Side{stored.width, shrink}.pixels())
      throw DecodeError("it is not of the size that its header gives");
    if (scan) decode_with(*scan, bytes);

    JDIMENSION first = whole_rows ? 0 : std::max<int64_t>(window.left - kMargin, 0);
    JDIMENSION count =
        (whole_rows ? state.output_width : std::min<int64_t>(window.right + kMargin, state.output_width)) - first;
    if (count < state.output_width) decoder_.call(library.crop, &first, &count);
    lead = window.left - first, width = count;
    skip_to(window.top);
  }

  void read(Pixel* rows, int64_t stride, int64_t count) {
    for (const int64_t end = next_ + count; next_ < end;) {
      JSAMPROW lines[kBand];
      const int64_t asked = std::min(kBand, end - next_);
      for (int64_t line = 0; line < asked; ++line) lines[line] = reinterpret_cast<JSAMPROW>(rows + line * stride);
      const int64_t given = decoder_.call(library_.read, lines, asked);
      if (!given) throw DecodeError("it gives no more rows");
      next_ += given, rows += given * stride;
    }
  }

  void finish() {
    if (next_ < decoder_.state.output_height) {
      skip_to(decoder_.state.output_height - 1);  // skipping the last row too would parse nothing
      read(scratch(width).get(), 0, 1);
    }
    decoder_.call(library_.finish);
  }

 private:
  // A crop gets this many extra columns, because colours are interpolated and come out wrong at its edge.
  static constexpr int64_t kMargin = 8;

  // Has the library ask `scan` for each MCU, and then go on reading at the marker after the scan.
  void decode_with(huffman::Scan& scan, std::string_view bytes) {
    jpeg_decompress_struct& state = decoder_.state;
    state.src->next_input_byte = reinterpret_cast<const unsigned char*>(bytes.data()) + scan.end();
    state.src->bytes_in_buffer = bytes.size() - scan.end();
    state.client_data = &scan;
    decoder_.entropy().decode_mcu = [](j_decompress_ptr asking, huffman::Block** blocks) -> int {
      if (!static_cast<huffman::Scan*>(asking->client_data)->decode(blocks))
        asking->err->error_exit(reinterpret_cast<j_common_ptr>(asking));
      return true;
    };
  }

  void skip_to(int64_t row) {
    if (row > next_) next_ += decoder_.call(library_.skip, row - next_);
  }

  const libjpeg::Library& library_;
  libjpeg::Decompressor decoder_;
  int64_t next_ = 0;
};

}  // namespace mmdata
