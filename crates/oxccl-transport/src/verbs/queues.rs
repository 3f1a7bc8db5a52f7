//! Completion queues and reliable queue pairs.

use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use super::abi::{
    self, AhAttr, Capacity, Channel, Completion, Cq, Qp, QpAttr, QpInit, RecvRequest, Segment, SendRequest,
};
use super::library::{Owned, check};
use super::ports::{Device, Port};

/// On RoCE the kernel looks the peer's address up while a queue pair connects, which can time out on a busy fabric. It is
/// tried again so often, each time after a pause that is so much longer.
pub const CONNECT_RETRIES: u32 = 34;
pub const CONNECT_PAUSE: Duration = Duration::from_millis(100);
/// Data of this size travels inside its request, on devices that have room for it.
const INLINE_BYTES: u32 = 96;

/// The `wr_id` of each kind of request. Requests of one kind complete in order.
pub const SEND: u64 = 0;
pub const NOTICE: u64 = 1;

/// Memory at the other end.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

impl Remote {
    /// Only the peer's NIC can tell whether an address is good, and it does.
    pub fn plus(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}

/// How to reach a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[allow(missing_docs)]
pub struct Address {
    pub is_roce: bool,
    /// Whether its packets need a global route header even inside a subnet.
    pub is_global: bool,
    pub mtu: u32,
    pub lid: u16,
    pub gid: [u8; 16],
    pub number: u32,
    pub first_packet: u32,
}

/// A completion queue, and the descriptor that signals it.
pub struct Completions {
    queue: Owned<Cq>,
    channel: Option<Owned<Channel>>,
    device: Arc<Device>,
}

impl Completions {
    pub fn new(device: &Arc<Device>, depth: usize) -> io::Result<Arc<Self>> {
        let library = &device.library;
        // SAFETY: the device is open, and the channel is paired with its destructor.
        let channel = unsafe {
            let channel = (library.ibv_create_comp_channel)(device.context.raw());
            Owned::new(channel, library.ibv_destroy_comp_channel, "make an RDMA completion channel")?
        };
        let made = Self::with(device, depth, Some(channel))?;
        rustix::fs::fcntl_setfl(made.descriptor(), rustix::fs::OFlags::NONBLOCK)?;
        Ok(made)
    }

    /// One without a descriptor, for a GPU to poll.
    pub fn unwatched(device: &Arc<Device>, depth: usize) -> io::Result<Arc<Self>> {
        Self::with(device, depth, None)
    }

    fn with(device: &Arc<Device>, depth: usize, channel: Option<Owned<Channel>>) -> io::Result<Arc<Self>> {
        let (library, signalled) = (&device.library, channel.as_ref().map_or(null_mut(), Owned::raw));
        // SAFETY: the device is open, and the queue is paired with its destructor.
        let queue = unsafe {
            let queue = (library.ibv_create_cq)(device.context.raw(), depth as _, null_mut(), signalled, 0);
            Owned::new(queue, library.ibv_destroy_cq, "make an RDMA completion queue")?
        };
        Ok(Arc::new(Self { queue, channel, device: device.clone() }))
    }

    pub fn raw(&self) -> *mut Cq {
        self.queue.raw()
    }

    fn channel(&self) -> &Owned<Channel> {
        self.channel.as_ref().expect("the host waits only on a queue with a channel")
    }

    pub fn is_inherited(&self) -> bool {
        self.queue.is_inherited()
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.channel().fields().fd) }
    }

    /// Takes as many completions as there are and `room` holds.
    pub fn take<'a>(&self, room: &'a mut [Completion]) -> io::Result<&'a [Completion]> {
        let poll = self.device.context.fields().poll_cq;
        // SAFETY: the queue is alive, and that is the room's size.
        let count = unsafe { poll(self.queue.raw(), room.len() as _, room.as_mut_ptr()) };
        Ok(&room[..count.try_into().map_err(|_| io::Error::other("the RDMA completion queue has failed"))?])
    }

    /// Makes the descriptor readable at the next completion, and not before.
    pub fn arm(&self) -> io::Result<()> {
        let (library, queue) = (&self.device.library, self.queue.raw());
        // SAFETY: the channel and its one queue are alive.
        let result = unsafe {
            while (library.ibv_get_cq_event)(self.channel().raw(), &mut null_mut(), &mut null_mut()) == 0 {
                (library.ibv_ack_cq_events)(queue, 1);
            }
            (self.device.context.fields().req_notify_cq)(queue, 0)
        };
        check(result, "ask for RDMA completion events")
    }

    /// The error in a completion, if it has one.
    pub fn outcome(&self, completion: &Completion) -> io::Result<()> {
        let advice = match completion.status {
            abi::WC_SUCCESS => return Ok(()),
            abi::WC_RETRY_EXC_ERR => ", so the peer's NIC does not answer",
            _ => "",
        };
        // SAFETY: the library has a static text for every number.
        let status = unsafe { CStr::from_ptr((self.device.library.ibv_wc_status_str)(completion.status)) };
        let (status, code) = (status.to_string_lossy(), completion.vendor_err);
        Err(io::Error::other(format!("an RDMA request ended with \"{status}\" (vendor code {code:#x}){advice}")))
    }
}

/// What a request does at the other end.
#[derive(Clone, Copy)]
pub enum Operation {
    Write,
    /// A write with immediate data.
    Notify(u32),
}

/// One end of a reliable connection. Once it is dropped, neither NIC touches this host's memory for it.
pub struct QueuePair {
    handle: Owned<Qp>,
    completions: Arc<Completions>,
    inline_bytes: u32,
    pub address: Address,
    /// How many reads and atomics may be under way in each direction, once it is connected.
    pub most_reads: u8,
}

impl QueuePair {
    /// A queue pair on which the other end may do what `access` says.
    pub fn new(port: &Port, completions: &Arc<Completions>, depths: [usize; 2], access: u32) -> io::Result<Self> {
        let (device, queue) = (&port.device, completions.queue.raw());
        let [max_send_wr, max_recv_wr] = depths.map(|depth| depth as u32);
        let create = |max_inline_data| {
            let cap = Capacity { max_send_wr, max_recv_wr, max_send_sge: 1, max_recv_sge: 1, max_inline_data };
            let mut init = QpInit { send_cq: queue, recv_cq: queue, cap, qp_type: abi::QPT_RC, ..Default::default() };
            // SAFETY: the domain and the queue are kept for as long as the result.
            let handle = unsafe {
                let made = (device.library.ibv_create_qp)(device.domain.raw(), &mut init);
                Owned::new(made, device.library.ibv_destroy_qp, "make an RDMA queue pair")
            };
            handle.map(|handle| (handle, max_inline_data))
        };
        let (handle, inline_bytes) = create(INLINE_BYTES).or_else(|_| create(0))?;
        // Numbers of queue pairs are used again, so a late packet must not fit the next connection.
        let mut random = [0; 4];
        rustix::rand::getrandom(&mut random[..3], rustix::rand::GetRandomFlags::empty())?;
        let address = Address {
            is_roce: port.is_roce(),
            is_global: port.is_roce() || port.attributes.flags & abi::QPF_GRH_REQUIRED != 0,
            mtu: port.attributes.active_mtu,
            lid: port.attributes.lid,
            gid: port.gid.gid,
            number: handle.fields().qp_num,
            first_packet: u32::from_le_bytes(random),
        };
        let pair = Self { handle, completions: completions.clone(), inline_bytes, address, most_reads: 1 };
        let (port_num, pkey_index) = (port.number, port.queues.partition);
        let attributes = QpAttr { port_num, pkey_index, qp_access_flags: access, ..Default::default() };
        let mask = abi::QP_PKEY_INDEX | abi::QP_PORT | abi::QP_ACCESS_FLAGS;
        pair.enter(
            abi::QPS_INIT,
            attributes,
            mask,
            &format!("prepare an RDMA queue pair with NCCL_IB_PKEY={pkey_index}"),
        )?;
        Ok(pair)
    }

    pub fn raw(&self) -> *mut Qp {
        self.handle.raw()
    }

    fn enter(&self, qp_state: u32, attributes: QpAttr, mask: i32, action: &str) -> io::Result<()> {
        let modify = self.completions.device.library.ibv_modify_qp;
        // SAFETY: the queue pair is alive.
        check(
            unsafe { modify(self.handle.raw(), &mut QpAttr { qp_state, ..attributes }, mask | abi::QP_STATE) },
            action,
        )
    }

    /// Has the NIC carry out no more requests, from either end. Those that it has finished keep their completions.
    pub fn stop(&self) {
        // Only a device that has failed refuses, and that has stopped too.
        let _ = self.enter(abi::QPS_ERR, QpAttr::default(), 0, "stop an RDMA queue pair");
    }

    /// As [`Self::try_to_connect`], until that does not time out.
    pub fn connect(&self, port: &Port, peer: &Address) -> io::Result<()> {
        let mut retries = 0;
        loop {
            match self.try_to_connect(port, peer) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut && retries < CONNECT_RETRIES => retries += 1,
                outcome => return outcome,
            }
            std::thread::sleep(CONNECT_PAUSE * retries);
        }
    }

    /// After a timeout it may be called again.
    pub fn try_to_connect(&self, port: &Port, peer: &Address) -> io::Result<()> {
        let own = &self.address;
        if peer.is_roce != own.is_roce {
            return Err(io::Error::other("one end is on InfiniBand and the other on RoCE; NCCL_IB_HCA can choose"));
        }
        let attributes = QpAttr {
            path_mtu: own.mtu.min(peer.mtu),
            dest_qp_num: peer.number,
            rq_psn: peer.first_packet,
            sq_psn: own.first_packet,
            ah_attr: AhAttr {
                is_global: (own.is_global || peer.is_global || own.gid[..8] != peer.gid[..8]).into(),
                dgid: peer.gid,
                sgid_index: port.gid.gid_index as u8,
                hop_limit: u8::MAX,
                traffic_class: port.queues.traffic_class,
                dlid: peer.lid,
                sl: port.queues.service_level,
                port_num: port.number,
                ..Default::default()
            },
            max_rd_atomic: self.most_reads,
            max_dest_rd_atomic: self.most_reads,
            timeout: port.queues.timeout,
            retry_cnt: port.queues.retries,
            // A peer that has not polled for long is waited for without end, which is what 7 means.
            rnr_retry: 7,
            min_rnr_timer: 12,
            ..Default::default()
        };
        let action = format!("find a path from {port} to {}", std::net::Ipv6Addr::from(peer.gid).to_canonical());
        let path = abi::QP_AV | abi::QP_PATH_MTU | abi::QP_DEST_QPN | abi::QP_RQ_PSN;
        self.enter(abi::QPS_RTR, attributes, path | abi::QP_MAX_DEST_RD_ATOMIC | abi::QP_MIN_RNR_TIMER, &action)?;
        let retries = abi::QP_TIMEOUT | abi::QP_RETRY_CNT | abi::QP_RNR_RETRY;
        let mask = retries | abi::QP_SQ_PSN | abi::QP_MAX_QP_RD_ATOMIC;
        self.enter(abi::QPS_RTS, attributes, mask, "start an RDMA queue pair")
    }

    /// Makes room for one more notice.
    pub fn await_notice(&self) -> io::Result<()> {
        let post = self.completions.device.context.fields().post_recv;
        let mut request = RecvRequest { wr_id: NOTICE, ..Default::default() };
        // SAFETY: the request names no memory.
        check(unsafe { post(self.handle.raw(), &mut request, &mut null_mut()) }, "post an RDMA receive")
    }

    /// Posts a request. Only a write from the host can be `inlined`, since the CPU then copies its data.
    ///
    /// # Safety
    /// `local` stays valid, and registered under its key, until the request completes or the queue pair ends.
    pub unsafe fn post(
        &self,
        wr_id: u64,
        operation: Operation,
        mut local: Segment,
        remote: Remote,
        inlined: bool,
    ) -> io::Result<()> {
        let (opcode, imm_data) = match operation {
            Operation::Write => (abi::WR_RDMA_WRITE, 0),
            Operation::Notify(immediate) => (abi::WR_RDMA_WRITE_WITH_IMM, immediate.to_be()),
        };
        let inline = if inlined && (1..=self.inline_bytes).contains(&local.length) { abi::SEND_INLINE } else { 0 };
        let mut request = SendRequest {
            wr_id,
            // Some devices read a length of zero as 2 GiB.
            num_sge: (local.length > 0).into(),
            sg_list: &mut local,
            opcode,
            send_flags: abi::SEND_SIGNALED | inline,
            imm_data,
            remote_addr: remote.address,
            rkey: remote.key,
            ..Default::default()
        };
        let post = self.completions.device.context.fields().post_send;
        // SAFETY: the caller vouches for the memory.
        check(unsafe { post(self.handle.raw(), &mut request, &mut null_mut()) }, "post an RDMA request")
    }
}
