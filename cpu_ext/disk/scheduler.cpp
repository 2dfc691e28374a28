#include "scheduler.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace hm {
namespace {

enum Plane { kBase, kResidual, kScales, kPlanes };

// In decode steps of one token.
constexpr double kHalfLife = 24;
// What is read ahead displaces what is cached, so beyond this many experts it may take only a
// share of the budget.
constexpr int kMinTasksAhead = 3, kBudgetsOverBytesAhead = 32;
constexpr Microseconds kSpin{50}, kNap{50'000};

int piece_count(const Layer& layer) { return layer.expert_count * kPlanes * layer.blocks; }

std::vector<int> first_pieces(std::span<const Layer> layers) {
  std::vector<int> firsts{0};
  for (const Layer& layer : layers) firsts.push_back(firsts.back() + piece_count(layer));
  return firsts;
}

uint64_t nanoseconds(Clock::duration time) { return std::chrono::nanoseconds(time).count(); }

int64_t own_processor_time() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace

Scheduler::Scheduler(const Kernels& kernels, Team& team, const PassShape& shape,
                     std::span<const Layer> layers, const Stream& stream, Mailbox& mailbox)
    : shape_(shape),
      layers_(layers.begin(), layers.end()),
      policy_(stream.policy),
      budget_(stream.budget),
      page_(stream.file.page),
      mailbox_(mailbox),
      first_pieces_(first_pieces(layers)),
      pieces_(stream.pieces, first_pieces_.back()),
      layer_count_(std::ranges::count_if(layers, piece_count)),
      pass_(kernels, team, shape, mailbox.progress),
      cache_(std::make_unique<PieceCache>(pieces_, budget_, !policy_.by_frequency)) {
  const int experts = std::ranges::max(layers, {}, &Layer::expert_count).expert_count;
  const int max_pieces = experts * kPlanes * shape.max_blocks;
  readers_ = std::make_unique<Readers>(stream.file, policy_.readers, experts, max_pieces,
                                       policy_.bytes_a_second);
  // Tasks point into these, so they must never grow.
  pairs_.reserve(size_t(shape.max_num_tokens) * shape.top_k), needs_.reserve(max_pieces);
  keys_.reserve(pairs_.capacity()), tasks_.reserve(experts), reads_.reserve(max_pieces);
  places_.resize(size_t(experts) * shape.max_blocks);
  // A unit that takes the place of another counts on from there.
  for (int i = 0; i < kCounters; ++i) counts_[i] = mailbox.counters[i];
}

Scheduler::~Scheduler() {
  // A read that never ends cannot be joined, and may yet write to its slot.
  if (is_disk_stuck_) (void)readers_.release(), (void)cache_.release();
}

Status Scheduler::run(uint32_t layer, const Round& round, int tokens) {
  // A round that failed has left its tasks half done.
  if (const Status status = mailbox_.status; status != Status::kOpen) return status;
  if (layer >= layers_.size()) return Status::kBadPlan;
  const Clock::time_point start = Clock::now();
  const Clock::duration busy_before = readers_->busy_time();
  const uint64_t others_before = counts_[kComputeNs] + counts_[kWaitNs];
  layer_ = layers_[layer], layer_.places = places_.data(), first_piece_ = first_pieces_[layer];
  if (!sort_pairs(round, tokens)) return Status::kBadPlan;
  make_tasks(round, tokens);

  while (first_undone_ < tasks_.size()) {
    ask_ahead();
    if (readers_->status() != Status::kOpen) return readers_->status();
    if (Task* task = widest_ready()) {
      if (!compute(*task, round)) return Status::kBadPlan;
    } else if (tasks_ahead_) {
      await_news();
    } else {
      make_room();
    }
  }

  const Clock::time_point scheduled = Clock::now();
  counts_[kScheduleNs] +=
      nanoseconds(scheduled - start) - (counts_[kComputeNs] + counts_[kWaitNs] - others_before);
  pass_.finish(round, tokens);
  counts_[kComputeNs] += nanoseconds(Clock::now() - scheduled);
  counts_[kReadNs] += nanoseconds(readers_->busy_time() - busy_before);
  publish();
  return Status::kOpen;
}

// -1 for a plane with no bytes.
int Scheduler::piece_of(int expert, int plane, int block) const {
  const int first = first_piece_ + (expert * kPlanes + plane) * layer_.blocks;
  const int piece = pieces_[first].blocks > 1 ? first : first + block;
  return pieces_[piece].blocks ? piece : -1;
}

bool Scheduler::sort_pairs(const Round& round, int tokens) {
  if (tokens > shape_.max_num_tokens) return false;
  keys_.clear();
  for (int pair = 0; pair < tokens * shape_.top_k; ++pair) {
    if (round.work[pair] == Work::kSkip) continue;
    const int expert = round.experts[pair], blocks = round.blocks[pair];
    if (round.work[pair] > Work::kFinish || expert < 0 || expert >= layer_.expert_count ||
        blocks < 0 || blocks > layer_.blocks)
      return false;
    if (first_block(expert) < blocks) keys_.push_back(uint64_t(expert) << 32 | pair);
  }
  std::ranges::sort(keys_);
  pairs_.assign(keys_.begin(), keys_.end());
  return true;
}

void Scheduler::make_tasks(const Round& round, int tokens) {
  // Many tokens at once say more about the next than one does, but less than as many steps would.
  const double steps = std::sqrt(tokens);
  cache_->age(steps / (kHalfLife * layer_count_));
  tasks_.clear(), needs_.clear();
  first_pending_ = first_undone_ = 0;
  for (size_t first = 0, end = 0; first < keys_.size(); first = end) {
    while (end < keys_.size() && keys_[end] >> 32 == keys_[first] >> 32) ++end;
    tasks_.push_back({int(keys_[first] >> 32), {&pairs_[first], end - first}, {}});
    // The weights have pushed all of this out of the processor's caches since the last token.
    const int count = kPlanes * layer_.blocks, piece = first_piece_ + tasks_.back().expert * count;
    for (int i = piece; i < piece + count; i += 2)
      __builtin_prefetch(&pieces_[i]), cache_->prefetch(i);
  }
  for (Task& task : tasks_) list_needs(task, round, 1 / steps);
  if (policy_.widest_first)
    std::ranges::sort(tasks_, {},
                      [](const Task& task) { return std::pair(-task.width, task.expert); });

  // So that the round's misses do not evict its hits. A task with no miss is ready at once.
  for (Task& task : tasks_) {
    size_t cached = 0;
    for (int piece : task.needs)
      if (cache_->slot(piece)) cache_->pin(piece), ++cached;
    if (cached == task.needs.size()) ask_for(task);
  }
}

// The longest prefix of each plane that any pair runs.
void Scheduler::list_needs(Task& task, const Round& round, double weight) {
  for (std::vector<int32_t>& counts : ending_at_) counts.assign(layer_.blocks + 1, 0);
  for (int pair : task.pairs) {
    ++ending_at_[kBase][round.blocks[pair]];
    ++ending_at_[kResidual][round.work[pair] == Work::kBase ? 0 : round.blocks[pair]];
  }
  const std::vector<int32_t>&any = ending_at_[kBase], &critical = ending_at_[kResidual];
  const size_t first = needs_.size();
  for (int plane : {kScales, kBase, kResidual}) {
    // The pairs that read this block of this plane, and those that run the block at all.
    int users = task.pairs.size(), running = users;
    const bool is_needed = !policy_.only_planes || plane != kResidual || critical[0] < users;
    for (int block = 0; is_needed && block < layer_.blocks; ++block) {
      users -= (plane == kResidual ? critical : any)[block], running -= any[block];
      if (policy_.only_prefix && (policy_.only_planes ? users : running) == 0) break;
      if (!shape_.has(task.expert, block)) continue;
      const int piece = piece_of(task.expert, plane, block);
      if (piece < 0) break;
      task.width += int64_t(users) * pieces_[piece].block_bytes;
      if (needs_.size() > first && needs_.back() == piece) continue;
      needs_.push_back(piece);
      cache_->note_use(piece, users * weight);
    }
  }
  task.needs = std::span(needs_).subspan(first);
}

// The disk's queue is kept full, in the order of priority, so that it never waits for this thread.
void Scheduler::ask_ahead() {
  for (; first_pending_ < tasks_.size(); ++first_pending_) {
    Task& task = tasks_[first_pending_];
    if (task.is_asked_for()) continue;
    const bool is_enough = policy_.overlap ? tasks_ahead_ >= kMinTasksAhead &&
                                                 bytes_ahead_ > budget_ / kBudgetsOverBytesAhead
                                           : tasks_ahead_ > 0 || widest_ready();
    if (is_enough || !ask_for(task)) break;
  }
  if (!reads_.empty()) hand_over_reads();
}

// A reader that wakes may take this thread's core. That time is the read's, not the scheduler's.
void Scheduler::hand_over_reads() {
  const Clock::time_point start = Clock::now();
  const int64_t before = own_processor_time();
  readers_->ask(reads_);
  reads_.clear();
  const int64_t own = own_processor_time() - before;
  counts_[kWaitNs] += std::max<int64_t>(nanoseconds(Clock::now() - start) - own, 0);
}

// False if the cache is full of pinned pieces. It goes on from there when called again.
bool Scheduler::ask_for(Task& task) {
  for (; !task.is_asked_for(); ++task.secured) {
    const int index = task.needs[task.secured];
    const Piece& piece = pieces_[index];
    if (cache_->slot(index)) {
      cache_->pin(index);
      ++counts_[kHits], counts_[kHitBytes] += piece.size();
      continue;
    }
    uint8_t* slot = cache_->allot(index);
    if (!slot) break;
    reads_.push_back({piece, slot, task.expert});
    ++counts_[kMisses], counts_[kStreamedBytes] += piece.size();
    task.asked_bytes += piece.size(), bytes_ahead_ += piece.size();
  }
  tasks_ahead_ += task.is_asked_for() && task.asked_bytes;
  return task.is_asked_for();
}

// The cached prefixes of pending tasks fill the cache. The first of those tasks fits by itself.
void Scheduler::make_room() {
  for (const Task& task : std::span(tasks_).subspan(first_pending_ + 1))
    for (int piece : task.needs) cache_->unpin(piece);
}

Scheduler::Task* Scheduler::widest_ready() {
  for (Task& task : std::span(tasks_).subspan(first_undone_))
    if (!task.is_done && task.is_asked_for() && readers_->is_done(task.expert)) return &task;
  return nullptr;
}

// A slow disk is no stall, so the watchdog is told of progress. A dead one is given up here. Naps
// are counted and not time, so that suspending the whole server is no fault.
void Scheduler::await_news() {
  const Clock::time_point start = Clock::now();
  const auto is_news = [this] { return widest_ready() || readers_->status() != Status::kOpen; };
  uint64_t reads = readers_->finished_reads();
  for (Microseconds silence{0}; !spin_until(is_news, kSpin);) {
    readers_->news.sleep(is_news, kNap);
    ++mailbox_.progress;
    const uint64_t before = std::exchange(reads, readers_->finished_reads());
    silence = reads == before ? silence + kNap : Microseconds{0};
    if (silence > std::chrono::duration<double>(policy_.patience_seconds)) {
      is_disk_stuck_ = true;
      readers_->fail(Status::kReadFailed, "is on a disk that has stopped answering");
    }
  }
  counts_[kWaitNs] += nanoseconds(Clock::now() - start);
}

bool Scheduler::compute(Task& task, const Round& round) {
  for (int block = first_block(task.expert); block < layer_.blocks; block += shape_.shards)
    for (int plane = 0; plane < kPlanes; ++plane) {
      const int index = piece_of(task.expert, plane, block);
      const uint8_t* place = index < 0 ? nullptr : cache_->slot(index);
      if (place)
        place += pieces_[index].offset % page_ +
                 (pieces_[index].blocks > 1 ? block * pieces_[index].block_bytes : 0);
      places_[task.expert * layer_.blocks + block].planes[plane] = place;
    }

  const Clock::duration busy_before = readers_->busy_time();
  const Clock::time_point start = Clock::now();
  const bool fits = pass_.add(layer_, round, task.pairs);
  counts_[kComputeNs] += nanoseconds(Clock::now() - start);
  counts_[kOverlapNs] += nanoseconds(readers_->busy_time() - busy_before);

  for (int piece : task.needs) cache_->unpin(piece);
  task.is_done = true;
  tasks_ahead_ -= task.asked_bytes > 0, bytes_ahead_ -= task.asked_bytes;
  while (first_undone_ < tasks_.size() && tasks_[first_undone_].is_done) ++first_undone_;
  return fits;
}

void Scheduler::publish() {
  counts_[kCachedBytes] = cache_->used_bytes();
  for (int i = 0; i < kCounters; ++i)
    mailbox_.counters[i].store(counts_[i], std::memory_order_relaxed);
}

}  // namespace hm
