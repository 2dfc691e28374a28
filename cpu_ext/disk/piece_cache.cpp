#include "piece_cache.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

namespace hm {

// Fresh pages cost faults, so a slab grows only at the cost of a piece this many times colder.
constexpr double kColderElsewhere = 8;
constexpr double kMaxWorth = 0x1p64;

void PieceCache::Unmap::operator()(uint8_t* start) const { munmap(start, size); }

PieceCache::PieceCache(std::span<const Piece> pieces, int64_t budget, bool is_lru)
    : budget_(budget), is_lru_(is_lru), entries_(pieces.size()) {
  std::map<int64_t, std::vector<int>> by_room;
  for (size_t i = 0; i < pieces.size(); ++i)
    if (pieces[i].blocks) by_room[pieces[i].room].push_back(i);
  for (const auto& [room, members] : by_room) {
    for (int piece : members) entries_[piece].slab = slabs_.size();
    // With a slot to spare, in case a kernel's last load reaches past its block.
    const size_t slots = std::min<size_t>(members.size(), budget / room), size = (slots + 1) * room;
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    // A huge page would hold memory for vacant slots; and a child must not share what a disk
    // writes.
    madvise(start, size, MADV_NOHUGEPAGE);
    madvise(start, size, MADV_DONTFORK);
    Slab& slab =
        slabs_.emplace_back(Slab{room, {static_cast<uint8_t*>(start), Unmap{size}}, {}, {}});
    for (size_t slot = slots; slot-- > 0;) slab.vacant.push_back(slab.memory.get() + slot * room);
    slab.heap.reserve(slots);
  }
}

void PieceCache::age(double halvings) {
  if (is_lru_ || (worth_ *= std::exp2(halvings)) < kMaxWorth) return;
  worth_ /= kMaxWorth;
  for (Entry& entry : entries_) entry.heat /= kMaxWorth;
  for (Slab& slab : slabs_)
    for (Rank& rank : slab.heap) rank.heat /= kMaxWorth;
}

void PieceCache::note_use(int piece, double weight) {
  double& heat = entries_[piece].heat;
  heat = is_lru_ ? ++worth_ : heat + weight * worth_;
}

void PieceCache::unpin(int piece) {
  Entry& entry = entries_[piece];
  entry.is_pinned = false;
  if (!entry.slot || entry.is_ranked) return;
  entry.is_ranked = true;
  std::vector<Rank>& heap = slabs_[entry.slab].heap;
  heap.push_back({entry.heat, piece});
  std::push_heap(heap.begin(), heap.end());
}

const PieceCache::Rank* PieceCache::coldest(Slab& slab) {
  std::vector<Rank>& heap = slab.heap;
  while (!heap.empty()) {
    const Rank top = heap.front();
    Entry& entry = entries_[top.piece];
    if (!entry.is_pinned && entry.heat == top.heat) return &heap.front();
    std::pop_heap(heap.begin(), heap.end());
    heap.pop_back();
    entry.is_ranked = false;
    if (!entry.is_pinned) unpin(top.piece);
  }
  return nullptr;
}

uint8_t* PieceCache::evict_coldest(Slab& slab) {
  Entry& entry = entries_[slab.heap.front().piece];
  std::pop_heap(slab.heap.begin(), slab.heap.end());
  slab.heap.pop_back();
  entry.is_ranked = false;
  used_ -= slab.room;
  return slab.vacant.emplace_back(std::exchange(entry.slot, nullptr));
}

uint8_t* PieceCache::allot(int piece) {
  Entry& entry = entries_[piece];
  Slab& own = slabs_[entry.slab];
  while (used_ + own.room > budget_) {
    Slab* giver = nullptr;
    double least = INFINITY;
    for (Slab& slab : slabs_)
      if (const Rank* rank = coldest(slab)) {
        const double heat = rank->heat * (&slab == &own || is_lru_ ? 1 : kColderElsewhere);
        if (heat < least) least = heat, giver = &slab;
      }
    if (!giver) return nullptr;
    uint8_t* vacated = evict_coldest(*giver);
    // LRU is only a baseline, and keeps its pages so as not to pay for these slabs.
    if (giver != &own && !is_lru_) madvise(vacated, giver->room, MADV_DONTNEED);
  }
  used_ += own.room;
  entry.slot = own.vacant.back(), entry.is_pinned = true;
  own.vacant.pop_back();
  return entry.slot;
}

}  // namespace hm
