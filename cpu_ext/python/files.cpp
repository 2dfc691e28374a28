// The pack's file: guarded where it is mapped, or read piece by piece.
#include "disk/scheduler.h"
#include "python/names.h"

void hm::python::bind_files(nb::module_& module) {
  nb::class_<Guard>(module, "Guard")
      .def_static("take", unlocked(Guard::take), "start"_a, "file"_a, "path"_a,
                  nb::rv_policy::reference)
      .def_static("of", unlocked(Guard::of), nb::rv_policy::reference)
      .def("vacate", unlocked(&Guard::vacate))
      .def("enter", &Guard::enter)
      .def("leave", unlocked(&Guard::leave));

  constexpr int kTruncated = File::kTruncated, kDamaged = File::kDamaged;
  HM_CONSTANTS(module, kTruncated, kDamaged);
  HM_ENUM(module, Counter, kHits, kMisses, kHitBytes, kStreamedBytes, kCachedBytes, kReadNs,
          kComputeNs, kOverlapNs, kWaitNs, kScheduleNs);
  HM_DTYPE(module, Piece, offset, digest, block_bytes, blocks, room);
  HM_STRUCT(module, File, path, descriptor, page, is_direct)
      .def("read", unlocked(&File::read), "pages"_a, "offset"_a, "size"_a);
  HM_STRUCT(module, Policy, only_planes, only_prefix, by_frequency, overlap, widest_first, readers,
            bytes_a_second, patience_seconds);
  HM_STRUCT(module, Stream, file, pieces, budget, policy);
  module.def("digest", unlocked(digest));
}
