// The pieces that a unit holds in RAM, within a budget. One thread uses it.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "disk.h"

namespace hm {

// Pieces of one size share a slab: a range of addresses with room for the whole budget. A piece
// takes the slot of the coldest on its slab. If another slab has a far colder one, that one's
// pages go back to the system instead. So nothing fragments, and the slabs follow the demand.
class PieceCache {
 public:
  // With `is_lru` the coldest is the one used longest ago, and not the one used least of late.
  PieceCache(std::span<const Piece> pieces, int64_t budget, bool is_lru);

  // Time passes, in which past uses lose half their weight so many times.
  void age(double halvings);
  // Absent pieces are counted too, so that one that comes back is known.
  void note_use(int piece, double weight);

  void prefetch(int piece) const { __builtin_prefetch(&entries_[piece]); }
  uint8_t* slot(int piece) const { return entries_[piece].slot; }
  // A slot for an absent piece, pinned. Null if only pinned pieces could make room.
  uint8_t* allot(int piece);
  void pin(int piece) { entries_[piece].is_pinned = true; }
  void unpin(int piece);

  int64_t used_bytes() const { return used_; }

 private:
  struct Entry {
    uint8_t* slot = nullptr;
    double heat = 0;
    int slab = 0;
    bool is_pinned = false, is_ranked = false;
  };
  struct Rank {
    double heat;
    int piece;
    // The heap's top is the coldest, and of equals the later block.
    bool operator<(const Rank& other) const {
      return heat != other.heat ? heat > other.heat : piece < other.piece;
    }
  };
  struct Unmap {
    size_t size;
    void operator()(uint8_t* start) const;
  };
  struct Slab {
    int64_t room;
    std::unique_ptr<uint8_t, Unmap> memory;
    std::vector<uint8_t*> vacant;
    // Heat only rises, so a rank is brought up to date when it reaches the top. A hit costs
    // nothing.
    std::vector<Rank> heap;
  };

  const Rank* coldest(Slab& slab);
  uint8_t* evict_coldest(Slab& slab);

  const int64_t budget_;
  const bool is_lru_;
  std::vector<Entry> entries_;
  std::vector<Slab> slabs_;
  int64_t used_ = 0;
  // What a use is worth now. It grows, which comes to the same as all heat fading.
  double worth_ = 1;
};

}  // namespace hm
