// This file declares the part of jpeglib.h that we use, for a machine without the headers of libjpeg-turbo. Pillow's
// wheel has only the library. tests/media/test_jpeg.py compares these declarations with the real ones.
#pragma once

#include <cstddef>

#define JMSG_LENGTH_MAX 200

using JDIMENSION = unsigned;
using JSAMPROW = unsigned char*;
using j_common_ptr = struct jpeg_common_struct*;
using j_decompress_ptr = struct jpeg_decompress_struct*;
enum J_COLOR_SPACE : int { JCS_EXT_RGBX = 7 };

struct jpeg_error_mgr {
  void (*error_exit)(j_common_ptr);
  void (*emit_message)(j_common_ptr, int level);
  void (*output_message)(j_common_ptr);
  void (*format_message)(j_common_ptr, char* text);
  std::byte unused[136];
};

struct jpeg_common_struct {
  jpeg_error_mgr* err;
};

// This is only the start of the real struct, which the library makes.
struct jpeg_source_mgr {
  const unsigned char* next_input_byte;
  size_t bytes_in_buffer;
};

// This is only the start of the real struct. The caller provides the room for the rest.
struct jpeg_decompress_struct {
  jpeg_error_mgr* err;
  std::byte unused_modules[16];
  void* client_data;
  std::byte unused_state[8];
  jpeg_source_mgr* src;
  std::byte unused_input_fields[16];
  J_COLOR_SPACE out_color_space;
  unsigned scale_num, scale_denom;
  std::byte unused_options[60];
  JDIMENSION output_width, output_height;
};

extern "C" {
jpeg_error_mgr* jpeg_std_error(jpeg_error_mgr*);
void jpeg_CreateDecompress(j_decompress_ptr, int version, size_t size);
void jpeg_destroy_decompress(j_decompress_ptr);
void jpeg_mem_src(j_decompress_ptr, const unsigned char* bytes, unsigned long size);
int jpeg_read_header(j_decompress_ptr, int needs_picture);
int jpeg_has_multiple_scans(j_decompress_ptr);
int jpeg_start_decompress(j_decompress_ptr);
void jpeg_crop_scanline(j_decompress_ptr, JDIMENSION* left, JDIMENSION* width);
JDIMENSION jpeg_skip_scanlines(j_decompress_ptr, JDIMENSION count);
JDIMENSION jpeg_read_scanlines(j_decompress_ptr, JSAMPROW* rows, JDIMENSION count);
int jpeg_finish_decompress(j_decompress_ptr);
}
