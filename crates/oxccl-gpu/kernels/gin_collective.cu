// Alltoall and two-shot allreduce over GIN. `device_api/collectives.rs` has the argument.
//
// It runs behind a call of one element, so all ranks are known to be in the same call, with their buffers free. Each
// block has a context of its own, and moves its share in hops: a put with a signal to every peer, and a wait for each
// peer's. Buffers that are not in windows go through boxes, which hold a slot for each rank. A small piece for the
// LSA team is stored by the block, and only its signal goes over GIN.
#include "device/gin.h"
#include "reduce_copy.h"

using namespace oxccl;

struct GinArgs {
  KernelComm comm;
  // Its communicator has only the number of ranks.
  CollectiveArgs call;
  ncclDevComm dev_comm;
  // A window's slot plus one, above an offset; zero if the buffer is in none.
  u64 input_place, output_place;
  // Among the resources, each block has a word from each rank, and then its boxes.
  u64 areas, area_bytes;
  // The ranks host by host, and a bit for the place of each host's last.
  u64 host_ends;
  u8 ranks_by_host[kMaxRanks];
};

// In a rank's word, beside the place of its output.
constexpr u64 kStagesInput = 1ull << 63;
// A peer is at most one hop ahead, so two inboxes that take turns are enough.
enum Box : u32 { kOutbox, kFirstInbox };
enum Hop : u32 { kExchange, kScatter, kGather };

__shared__ ReduceCopy work;

// A round has a piece for each rank.
struct Round {
  u64 start, stride, most_bytes, end;
  OXCCL_INLINE u64 offset(u32 rank) const { return start + rank * stride; }
  OXCCL_INLINE u64 bytes(u32 rank) const { return offset(rank) < end ? least(most_bytes, end - offset(rank)) : 0; }
};

struct Block {
  const GinArgs& args;
  const ncclDevComm& dev_comm = args.dev_comm;
  const u32 rank = dev_comm.rank, ranks = dev_comm.nRanks;
  // Whether all outputs are in one window, and whether, besides, no rank needs its outbox.
  bool lands_in_output = false, needs_no_box = false;

  // What this rank's proxy or NIC writes can be stopped when the call fails, but not a peer's stores or copy engines.
  OXCCL_INLINE bool may_land(u32 peer) const {
    return lands_in_output && u32(device::Context{dev_comm, 0}.lsa_rank_of(peer)) >= u32(dev_comm.lsaSize);
  }

  OXCCL_INLINE bool has_peer() const { return threadIdx.x < ranks && threadIdx.x != rank; }
  OXCCL_INLINE u64 word(u32 of) const { return args.areas + blockIdx.x * args.area_bytes + 8 * of; }
  OXCCL_INLINE u64 slot(u32 box, u32 of) const {
    return word(kMaxRanks) + u64(box * ranks + of) * args.call.slot_bytes;
  }
  OXCCL_INLINE u64 own(u64 offset) const { return dev_comm.internal.resources + offset; }

  OXCCL_INLINE device::WindowByte in_window(u64 place, u64 offset) const {
    const u64 entry = (place & ~kStagesInput) >> device::kOffsetBits;
    return {ncclWindow_t(dev_comm.internal.windows + entry * dev_comm.internal.windowBytes),
            (place & device::kNowhere) + offset};
  }

  // Waits for each peer's next signal, and until this rank's sources are free. False if the communicator has failed.
  OXCCL_INLINE bool end_hop() const {
    const ncclGin gin(dev_comm, blockIdx.x);
    if (has_peer()) {
      const u64 count = ++*gin.getSignalShadowPtr(threadIdx.x);
      // What a peer has handed to its proxy may arrive after the peer has left.
      const int peer =
          dev_comm.internal.lsaBackEnd == device::kProxy ? device::kAnyPeer : gin.context().lsa_rank_of(threadIdx.x);
      const u64 report = args.comm.device_status + kStatusHops + 8 * (blockIdx.x * kMaxRanks + threadIdx.x);
      u32 polls = 0;
      device::await(dev_comm, peer, device::NoDeadline(), [&] {
        if (++polls % kSpinsPerCheck == 0) store_relaxed(report, count);
        return gin.readSignal(threadIdx.x) >= count;
      });
    }
    gin.flush(ncclCoopCta());
    return !__syncthreads_or(device::has_given_up(dev_comm));
  }

  OXCCL_INLINE bool swap_places() {
    const u64 own_word = args.output_place | (args.input_place ? 0 : kStagesInput);
    if (has_peer()) {
      ncclGin(dev_comm, blockIdx.x)
          .putValue(ncclTeamWorld(dev_comm), threadIdx.x, dev_comm.resourceWindow, word(rank), own_word,
                    ncclGin_StrongSignalInc{rank});
    }
    if (!end_hop()) return false;
    const u64 theirs = has_peer() ? load_relaxed(own(word(threadIdx.x))) : own_word;
    const bool differs = in_window(theirs, 0).window != in_window(own_word, 0).window;
    lands_in_output = !__syncthreads_or(differs || !args.output_place);
    needs_no_box = !__syncthreads_or(theirs >> 63) && lands_in_output && dev_comm.lsaSize == 1;
    return true;
  }

  static OXCCL_INLINE void copy(const Copy& range) {
    OXCCL_ROLLED
    for (u64 offset = wave_index() * kTileBytes; offset < range.bytes; offset += kWaves * kTileBytes) {
      range.move_tile(offset);
    }
  }

  // This rank's slice, from its own input and the inbox, by the fixed tree: each host's ranks, and then the hosts.
  OXCCL_INLINE void reduce(const Round& round, u32 inbox) const {
    __shared__ u64 terms[kMaxRanks];
    const u64 offset = round.offset(rank);
    if (threadIdx.x < ranks) {
      const u32 from = args.ranks_by_host[threadIdx.x];
      terms[threadIdx.x] = from == rank ? args.call.input + offset : own(slot(inbox, from));
    }
    // The terms of a level are in `starts`, and a node ends after each place in `ends`. A node's sum takes the slot and
    // the place of its first term.
    u64 starts = ~0ull >> (64 - ranks), ends = args.host_ends;
    OXCCL_ROLLED
    for (u32 first = 0, nodes = 0;;) {
      u32 last = first;
      while (!(ends >> last & 1)) ++last;
      const bool is_final = first == 0 && last + 1 == ranks;
      __syncthreads();
      if (threadIdx.x == 0) {
        u32 count = 0;
        OXCCL_ROLLED for (u32 at = first; at <= last; ++at) {
          if (starts >> at & 1) work.sources[count++] = terms[at];
        }
        if (count > 1) terms[first] = own(slot(inbox, args.ranks_by_host[first]));
        work.destinations[0] = is_final ? args.call.output + offset : terms[first];
        work.destinations[1] = own(slot(kOutbox, rank));
        work.bytes = count > 1 ? round.bytes(rank) : 0, work.source_count = count;
        work.destination_count = is_final && !args.output_place ? 2 : 1;
      }
      __syncthreads();
      work.run(reduction_of_node(args.call.data_type, args.call.op, work.source_count, ranks, is_final));
      if (is_final) return;
      // In the next level, only this node's first place is a term, and only every sixteenth node ends one.
      starts &= ~((~0ull >> (63 - last)) & (~1ull << first));
      if (++nodes % kSumRadix && last + 1 < ranks) ends &= ~(1ull << last);
      first = last + 1 < ranks ? last + 1 : nodes = 0;
    }
  }

  OXCCL_INLINE device::WindowByte destination(u32 peer, Hop hop, const Round& round, u32 inbox) const {
    if (hop != kScatter && may_land(peer)) return in_window(load_relaxed(own(word(peer))), round.offset(rank));
    return {dev_comm.resourceWindow, slot(inbox, rank)};
  }

  // The address to which the block stores a piece itself, whatever the back end. Zero if the piece needs a put.
  OXCCL_INLINE u64 stored_at(u32 peer, device::WindowByte to, u64 bytes) const {
    const u32 lsa_peer = device::Context{dev_comm, 0}.lsa_rank_of(peer);
    if (lsa_peer >= u32(dev_comm.lsaSize) || bytes > dev_comm.internal.storeBytes) return 0;
    const device::Part part = device::lsa_part(to.window, lsa_peer);
    return bytes && part.holds(to.offset, bytes) ? part.start + to.offset : 0;
  }

  OXCCL_INLINE bool run_hop(Hop hop, const Round& round, u32 inbox) const {
    const u64 source_place = hop == kGather ? args.output_place : args.input_place;
    // The whole slice must have been reduced.
    if (hop == kGather) __syncthreads();
    OXCCL_ROLLED
    for (u32 peer = 0; peer < ranks; ++peer) {
      const u32 piece = hop == kGather ? rank : peer;
      u64 to = hop == kExchange ? args.call.output + round.offset(rank) : 0;
      if (peer != rank) {
        to = stored_at(peer, destination(peer, hop, round, inbox), round.bytes(piece));
        if (!to && !source_place && hop != kGather) to = own(slot(kOutbox, peer));
      }
      const u64 source = hop == kGather ? args.call.output : args.call.input;
      if (to) copy({source + round.offset(piece), to, round.bytes(piece)});
    }
    __syncthreads();
    if (has_peer()) {
      const u32 peer = threadIdx.x, piece = hop == kGather ? rank : peer;
      const device::WindowByte to = destination(peer, hop, round, inbox);
      device::WindowByte from{dev_comm.resourceWindow, slot(kOutbox, piece)};
      if (source_place) from = in_window(source_place, round.offset(piece));
      const u64 bytes = stored_at(peer, to, round.bytes(piece)) ? 0 : round.bytes(piece);
      // An empty piece may start past the end of its window.
      ncclGin(dev_comm, blockIdx.x)
          .put(ncclTeamWorld(dev_comm), peer, to.window, bytes ? to.offset : 0, from.window, bytes ? from.offset : 0,
               bytes, ncclGin_StrongSignalInc{rank});
    }
    if (!end_hop()) return false;
    if (hop == kScatter) return reduce(round, inbox), true;
    OXCCL_ROLLED
    for (u32 peer = 0; peer < ranks; ++peer) {
      if (peer == rank || may_land(peer)) continue;
      copy({own(slot(inbox, peer)), args.call.output + round.offset(peer), round.bytes(peer)});
    }
    return true;
  }

  // `begin` to `end` is the block's share of each segment.
  OXCCL_INLINE bool run(u64 begin, const u64 end) {
    if (__syncthreads_or(has_failed(args.comm)) || !swap_places()) return false;
    const bool reduces = args.call.reduces;
    const u64 slot_bytes = args.call.slot_bytes;
    OXCCL_ROLLED
    for (u32 hops = 0; begin < end; ++hops) {
      const Hop hop = !reduces ? kExchange : hops % 2 ? kGather : kScatter;
      const u64 left = end - begin, slice = ((left - 1) / ranks / kShareAlignment + 1) * kShareAlignment;
      const u64 bytes = reduces ? least(slice, slot_bytes) : needs_no_box ? left : least(left, slot_bytes);
      const Round round{begin, reduces ? bytes : args.call.segment_bytes, bytes, reduces ? end : ~0ull};
      if (!run_hop(hop, round, kFirstInbox + hops % 2)) return false;
      if (hop != kScatter) begin += reduces ? bytes * ranks : bytes;
    }
    return true;
  }
};

OXCCL_KERNEL(oxccl_gin_collective, GinArgs) {
  start_block(args.comm);
  const CollectiveArgs& call = args.call;
  const u64 begin = blockIdx.x * call.share_bytes, end = least(begin + call.share_bytes, call.segment_bytes);
  if (!Block{args}.run(begin, end)) {
    announce_failure(args.comm);
    OXCCL_ROLLED
    for (u32 segment = 0; segment < (call.reduces ? 1 : call.comm.ranks); ++segment) {
      poison(call.output + segment * call.segment_bytes + begin, end - begin, call.data_type);
    }
  }
  count_finished_block(args.comm);
}
