#include "arrays.h"

namespace mmdata {

void bind_media(nb::module_&) {}

}  // namespace mmdata
