// Prints the layouts, constants and signatures that the JPEG decoder relies on, as the header in use declares them.
#include <iostream>
#include <typeinfo>

#include "libjpeg.h"
#ifdef JPEGLIB_H
#include <jpegint.h>
#endif

#define SHOW(value) std::cout << #value " " << (value) << "\n"
#define FIELD(type, member) SHOW(offsetof(type, member)), SHOW(typeid(decltype(type::member)).name())
#define FUNCTION(member) SHOW(typeid(decltype(mmdata::libjpeg::Library::member)).name())

int main() {
#ifdef JPEGLIB_H
  std::cout << "jpeglib.h\n";
  constexpr auto version = mmdata::libjpeg::kVersions[JPEG_LIB_VERSION == 80];
  static_assert(version.first == JPEG_LIB_VERSION && version.second == sizeof(jpeg_decompress_struct));
  using mmdata::libjpeg::EntropyModule;
  static_assert(offsetof(jpeg_decompress_struct, entropy) == version.second - mmdata::libjpeg::kEntropyFromEnd);
  static_assert(offsetof(jpeg_entropy_decoder, decode_mcu) == offsetof(EntropyModule, decode_mcu));
  static_assert(std::is_same_v<decltype(jpeg_entropy_decoder::decode_mcu), decltype(EntropyModule::decode_mcu)>);
#else
  std::cout << "fallback\n";
#endif
  SHOW(JMSG_LENGTH_MAX), SHOW(JCS_EXT_RGBX);
  SHOW(sizeof(jpeg_error_mgr)), SHOW(sizeof(J_COLOR_SPACE));
  FIELD(jpeg_error_mgr, error_exit), FIELD(jpeg_error_mgr, emit_message), FIELD(jpeg_error_mgr, format_message);
  FIELD(jpeg_common_struct, err), FIELD(jpeg_decompress_struct, err), FIELD(jpeg_decompress_struct, out_color_space);
  FIELD(jpeg_decompress_struct, scale_num), FIELD(jpeg_decompress_struct, scale_denom);
  FIELD(jpeg_decompress_struct, output_width), FIELD(jpeg_decompress_struct, output_height);
  FIELD(jpeg_decompress_struct, client_data), FIELD(jpeg_decompress_struct, src);
  FIELD(jpeg_source_mgr, next_input_byte), FIELD(jpeg_source_mgr, bytes_in_buffer);
  FUNCTION(std_error), FUNCTION(create), FUNCTION(destroy), FUNCTION(mem_src), FUNCTION(read_header);
  FUNCTION(has_multiple_scans), FUNCTION(start), FUNCTION(crop), FUNCTION(skip), FUNCTION(read), FUNCTION(finish);
}
