// The quantisers, and the probes of the machine.
#include "grid.h"
#include "probes.h"
#include "python/names.h"
#include "rows/math.h"
#include "rows/trellis.h"

void hm::python::bind_tools(nb::module_& module) {
  module.def("round_groups", unlocked(round_groups), "weights"_a, "factors"_a.none(), "rows"_a,
             "columns"_a, "base_bits"_a, "residual_bits"_a, "codes"_a, "scales"_a);
  HM_STRUCT(module, Reading, weights, carried, feedback, cost);
  module.def("round_with_feedback", unlocked(round_with_feedback), "base"_a, "precise"_a, "rows"_a,
             "base_bits"_a, "residual_bits"_a, "highest"_a, "trials"_a, "codes"_a, "scales"_a);
  module.def("rotate_rows", unlocked(rotate_rows));
  module.def("search_trellis", unlocked(search_trellis));
  module.def("probe_memory", unlocked(probe_memory));
  module.def("probe_dots", unlocked(probe_dots));
}
