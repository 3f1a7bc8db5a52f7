// The moves of one phase of a program, on one chunk.
//
// A bucket's calls lie end to end in one range of offsets, and its waves take tiles of that. Where a tile has a long
// run within one call, the wave does it as the kernel for large calls would. All else goes a unit for each lane,
// whichever call that is in: short calls, packets, and partial results that are wider than their elements.
#pragma once

#include "group.h"
#include "multicast.h"
#include "reduce_copy.h"
#include "transfers.h"

namespace oxccl {

constexpr u32 kLongestTileBytes = 4 * kTileBytes;
// A move with more sources or destinations goes unit by unit.
constexpr u32 kMostInRun = 16;

// Where the chunk that the block is running lies.
struct Chunk {
  const BucketArgs* bucket;
  u64 begin, end;
  // How many chunks of its task have come before it.
  u32 number;
  // The addresses of this rank's staged data and of its net area, and the offset of the staging area in a peer's heap.
  u64 inbox, net, outbox;
  u32 piece_bytes;
  // Of packets; zero if data is staged.
  u32 flag;
  // Where several blocks share the moves: this one's first wave among them, and all their waves.
  u32 first_wave, waves;
};

__shared__ Chunk chunk;

// The call that has byte `at` of the bucket, or the padding before the next.
OXCCL_INLINE const CallArgs& call_at(u64 at) {
  const CallArgs* calls = group_at<CallArgs>(chunk.bucket->calls);
  OXCCL_ROLLED for (u32 count = chunk.bucket->call_count; count > 1;) {
    u32 half = count / 2;
    if (calls[half].start <= at) calls += half;
    count -= half;
  }
  return *calls;
}

// Some bytes of one move, within one call.
class Cursor {
  const MoveStep& move_;
  // From the start of the move, and from the start of the call.
  u32 in_move_;
  const CallArgs& call_;
  u64 in_call_;

 public:
  OXCCL_INLINE Cursor(const MoveStep& move, u32 in_move)
      : move_(move),
        in_move_(in_move),
        call_(call_at(start(move) + in_move)),
        in_call_(start(move) + in_move - call_.start) {}

  static OXCCL_INLINE u64 start(const MoveStep& move) {
    return chunk.begin + move.first * chunk.piece_bytes -
           u64(move.lag * chunk.bucket->chunk_pieces) * chunk.piece_bytes;
  }

  // The bytes from here to the end of the call, or `most`.
  OXCCL_INLINE u32 left(u32 most) const {
    u64 bytes = bytes_of(call_.call);
    return in_call_ < bytes ? u32(least<u64>(bytes - in_call_, most)) : 0;
  }

  // Sources come first among a move's places.
  OXCCL_INLINE PlaceArgs place(u32 index) const { return group_at<PlaceArgs>(move_.places)[index]; }

  OXCCL_INLINE u64 address(PlaceArgs place, u32 growth) const {
    u32 staged = place.offset * chunk.piece_bytes + in_move_ * growth, spread = chunk.flag ? 2 : 1;
    if (place.area == kAreaNet) return chunk.net + staged;
    if (place.area == kAreaInbox || place.area == kAreaOutbox) {
      u32 at = place.area == kAreaInbox ? group_comm.rank : place.rank;
      u64 area = place.area == kAreaInbox ? chunk.inbox : heap_of(group_comm, at) + chunk.outbox;
      return area + spread * staged + (chunk.flag ? 0 : link_offset(group_comm, at, place.rank));
    }
    u64 buffer = place.area == kAreaInput ? call_.input : call_.output;
    if (place.rank != group_comm.rank)
      buffer = headers[place.rank][place.area == kAreaInput ? kInputAddress : kOutputAddress];
    return buffer + place.offset * bytes_of(call_.call) + in_call_;
  }

  OXCCL_INLINE Reduction reduction() const {
    if (!(move_.flags & kMoveFolds)) return {};
    u32 op = kind_of(call_.call) >> kOpShift & 7;
    if (op == kOpScaledSum && !(move_.flags & kMoveReadsInputs)) op = kOpSum;
    return reduction_of_node(data_type_of(call_.call), op, move_.sources, group().ranks, move_.flags & kMoveIsFinal);
  }

  // By one wave.
  OXCCL_INLINE void move_run(u32 bytes) const {
    __shared__ BasicReduceCopy<kMostInRun, 1> runs[kWaves];
    auto& run = runs[wave_index()];
    u32 lane = lane_index(), sources = move_.sources;
    sync_lanes(kAllLanes);
    if (lane < sources) run.sources[lane] = address(place(lane), 1);
    if (lane < move_.destinations) run.destinations[lane] = address(place(sources + lane), 1);
    if (lane == 0) run.bytes = bytes, run.source_count = sources, run.destination_count = move_.destinations;
    sync_lanes(kAllLanes);
    bool is_in_place = !(move_.flags & kMoveFolds) && move_.destinations == 1 && run.sources[0] == run.destinations[0];
    if (!is_in_place) run.run(reduction(), Passage(move_.passage));
  }

  // By one wave: the switch's sum of staged data, to the output or to every rank's staging memory.
  OXCCL_INLINE void sum_in_switch(u32 bytes) const {
    constexpr u32 kBatch = 4, kRow = 16 * kWave;
    PlaceArgs to = place(1);
    u64 from = chunk.inbox + chunk.bucket->multicast + place(0).offset * chunk.piece_bytes + in_move_;
    u64 copies = heap_of(group_comm, group_comm.rank) + chunk.outbox + chunk.bucket->multicast;
    u64 target = to.area == kAreaOutput ? address(to, 1) : copies + to.offset * chunk.piece_bytes + in_move_;
    fence_aliases();
    OXCCL_ROLLED for (u32 at = 16 * lane_index(); at < bytes; at += kBatch * kRow) {
      Pack sums[kBatch] = {};
      OXCCL_UNROLL for (u32 i = 0; i < kBatch; i++) {
        if (at + i * kRow < bytes) sums[i] = sum_of_copies(data_type_of(call_.call), from + at + i * kRow);
      }
      OXCCL_ROLLED for (u32 row = at; row < least(bytes, at + kBatch * kRow); row += kRow) {
        to.area == kAreaOutput ? store_pack(target + row, least(bytes - row, 16u), sums[0])
                               : store_to_copies(target + row, sums[0]);
        OXCCL_UNROLL for (u32 i = 1; i < kBatch; i++) sums[i - 1] = sums[i];
      }
    }
    fence_aliases();
  }

  // By one thread. False if a wait has failed.
  OXCCL_INLINE bool move_unit() const {
    u32 bytes = left(8);
    if (bytes == 0) return true;
    Arithmetic arithmetic = reduction().arithmetic;
    Fold fold = {};
    // A wide partial result is a few units of f32, which are the words of a fold of the narrow type.
    u32 words = move_.growths[0];
    Arithmetic each = words > 1 ? Arithmetic{kTypeF32, arithmetic.op, 0, kNoSource, 0} : arithmetic;
    if (move_.growths[1] > 1) each.end = kNoSource;
    OXCCL_ROLLED for (u32 word = words; word-- > 0;) {
      Fold next;
      if (!fold_sources(each, 8 * word, bytes, next)) return false;
      fold = words > 1 ? Fold{{next.words[0], fold.words[0], fold.words[1], fold.words[2]}} : next;
    }
    if (words > move_.growths[1]) {
      arithmetic.end = 0;
      fold = fold_batch(arithmetic, {}, 0, 0, fold);
    }
    OXCCL_ROLLED for (u32 i = 0; i < move_.destinations; i++) {
      PlaceArgs to = place(move_.sources + i);
      u64 at = address(to, move_.growths[1]);
      if (to.area == kAreaOutput) {
        store_unit(at, bytes, fold.words[0]);
      } else if (to.area == kAreaOutbox && chunk.flag) {
        send_packet(at, fold.words[0], chunk.flag);
      } else {
        OXCCL_UNROLL for (u32 word = 0; word < 4; word++) {
          if (word < move_.growths[1]) store(at + 8 * word, fold.words[word]);
        }
      }
    }
    return true;
  }

 private:
  // Folds the unit at `offset` of every source, with a batch of loads in flight.
  OXCCL_INLINE bool fold_sources(Arithmetic arithmetic, u32 offset, u32 bytes, Fold& fold) const {
    constexpr u32 kBatch = 4;
    fold = {};
    u32 carried = move_.growths[2];
    if (carried) {
      u64 at = address(place(0), carried);
      OXCCL_UNROLL for (u32 word = 0; word < 4; word++) {
        if (word < carried) fold.words[word] = load<u64>(at + 8 * word);
      }
    }
    OXCCL_ROLLED for (u32 first = carried != 0; first < move_.sources; first += kBatch) {
      u32 count = least<u32>(move_.sources - first, kBatch);
      Units units = {};
      Pack packets[kBatch] = {};
      u32 awaited = 0;
      OXCCL_UNROLL for (u32 i = 0; i < kBatch; i++) {
        if (i >= count) continue;
        PlaceArgs from = place(first + i);
        u64 at = address(from, move_.growths[0]) + offset;
        if (from.area == kAreaInbox && chunk.flag) {
          packets[i] = load_halves_relaxed(at), units.of[i] = at, awaited |= 1 << i;
        } else {
          units.of[i] = load_unit(at, from.area == kAreaInput ? bytes : 8);
        }
      }
      OXCCL_UNROLL for (u32 i = 0; i < kBatch; i++) {
        if (!(awaited >> i & 1)) continue;
        u32 peer = place(first + i).rank;
        if (!await_packet(group_comm, group().fingerprint, peer, kData, units.of[i], chunk.flag, packets[i]))
          return false;
        units.of[i] = unit_of(packets[i]);
      }
      if (move_.flags & kMoveFolds) {
        fold = fold_batch(arithmetic, units, first, count, fold);
      } else {
        fold.words[0] = units.of[0];
      }
    }
    return true;
  }
};

// By one wave: bytes [at, end) of a move. False for a thread whose wait has failed.
OXCCL_INLINE bool move_tile(const MoveStep& move, u32 at, u32 end) {
  if (kHasMulticast && chunk.bucket->multicast && move.flags & kMoveFolds) {
    Cursor(move, at).sum_in_switch(end - at);
    return true;
  }
  bool ok = true, has_runs = !chunk.flag && move.growths[0] == 1 && move.growths[1] == 1 && !move.growths[2] &&
                             move.sources <= kMostInRun && move.destinations <= kMostInRun;
  while (at < end) {
    u32 run = 0;
    if (has_runs) {
      Cursor cursor(move, at);
      run = cursor.left(end - at);
      if (run >= 2 * kUnitRowBytes) cursor.move_run(run);
    }
    if (run < 2 * kUnitRowBytes && at + 8 * lane_index() < end)
      ok = ok && Cursor(move, at + 8 * lane_index()).move_unit();
    at += run < 2 * kUnitRowBytes ? kUnitRowBytes : (run + 15) / 16 * 16;
  }
  return ok;
}

// By the whole block. False for a thread whose wait has failed.
OXCCL_INLINE bool run_moves(const PhaseArgs& phase) {
  u32 tile = kUnitRowBytes, index = chunk.first_wave + wave_index();
  while (!chunk.flag && tile < kLongestTileBytes &&
         u64(2 * tile) * chunk.waves <= u64(phase.pieces) * chunk.piece_bytes)
    tile *= 2;
  // Waves without a tile leave their issue slots to the others.
  if (index >= u64(phase.pieces) * ((chunk.piece_bytes + tile - 1) >> lowest_bit(tile))) return true;
  bool ok = true;
  OXCCL_ROLLED for (u32 number = 0; number < phase.move_count; number++) {
    const MoveStep& move = group_at<MoveStep>(phase.moves)[number];
    u64 start = move.lag > chunk.number ? chunk.end : least(Cursor::start(move), chunk.end);
    u32 bytes = u32(least<u64>(chunk.end - start, move.pieces * chunk.piece_bytes)),
        tiles = (bytes + tile - 1) >> lowest_bit(tile);
    OXCCL_ROLLED for (; index < tiles; index += chunk.waves) ok &=
        move_tile(move, index * tile, least(bytes, (index + 1) * tile));
    index -= tiles;
  }
  return ok;
}

}  // namespace oxccl
