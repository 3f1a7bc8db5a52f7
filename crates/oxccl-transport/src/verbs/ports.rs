//! Finds this host's RDMA ports, and the address to use on each.

use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use super::abi::{self, Context, DeviceAttr, GidEntry, Pd, PortAttr};
use super::library::{Library, Owned, Pinning, check};
use super::{GidPreference, PortFilter};

/// What the settings say about RDMA.
#[derive(Clone, Debug)]
pub struct Options {
    /// The file or name of libibverbs.
    pub library: PathBuf,
    /// `NCCL_IB_HCA`
    pub filter: PortFilter,
    /// `NCCL_IB_GID_INDEX`, for RoCE.
    pub gid_index: Option<u8>,
    /// It counts where there is no index.
    pub gid_preference: GidPreference,
    /// For every queue pair.
    pub queues: QueueOptions,
}

/// What the settings say about queue pairs. The defaults are NCCL's.
#[derive(Clone, Copy, Debug)]
pub struct QueueOptions {
    /// `NCCL_IB_TC`
    pub traffic_class: u8,
    /// `NCCL_IB_SL`
    pub service_level: u8,
    /// `NCCL_IB_TIMEOUT`: 4.096 us times 2 to this power passes before each retry.
    pub timeout: u8,
    /// `NCCL_IB_RETRY_CNT`
    pub retries: u8,
    /// `NCCL_IB_PKEY`, which is an index into the port's table.
    pub partition: u16,
    /// `NCCL_IB_QPS_PER_CONNECTION`
    pub per_rail: usize,
    /// `NCCL_IB_PCI_RELAXED_ORDERING`
    pub is_relaxed: bool,
}

impl Default for QueueOptions {
    fn default() -> Self {
        Self {
            traffic_class: 0,
            service_level: 0,
            timeout: 20,
            retries: 7,
            partition: 0,
            per_rail: 1,
            is_relaxed: true,
        }
    }
}

impl Default for Options {
    fn default() -> Self {
        let library = "libibverbs.so.1".into();
        Self {
            library,
            filter: PortFilter::default(),
            gid_index: None,
            gid_preference: GidPreference::default(),
            queues: QueueOptions::default(),
        }
    }
}

/// An open device.
pub(super) struct Device {
    pub library: Library,
    pub pinning: Pinning,
    pub domain: Owned<Pd>,
    pub context: Owned<Context>,
}

/// A port that is ready for use.
#[derive(Clone)]
pub struct Port {
    /// The name of its device, such as `mlx5_0`.
    pub name: String,
    pub(super) number: u8,
    pub(super) device: Arc<Device>,
    pub(super) attributes: PortAttr,
    pub(super) gid: GidEntry,
    pub(super) queues: QueueOptions,
}

/// The ports that the filter admits.
#[derive(Default)]
pub struct Survey {
    /// In the order of their names.
    pub ports: Vec<Port>,
    /// Why each of the others cannot be used.
    pub unusable: Vec<String>,
}

impl Survey {
    /// Whether the kernel has any RDMA device. A host without one needs no libibverbs.
    pub fn has_devices() -> bool {
        std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
    }

    /// Asks libibverbs.
    pub fn take(options: &Options) -> io::Result<Self> {
        let library = Library::load(&options.library)?;
        let (mut survey, mut count) = (Self::default(), 0);
        // SAFETY: the list holds `count` devices until it is freed, and those that were opened outlive it.
        unsafe {
            let list = (library.ibv_get_device_list)(&mut count);
            if list.is_null() {
                return Err(oxccl_os::while_trying("list RDMA devices")(io::Error::last_os_error()));
            }
            for &device in std::slice::from_raw_parts(list, count as usize) {
                let name = CStr::from_ptr((*device).name.as_ptr()).to_string_lossy();
                if (1..=u8::MAX).any(|number| options.filter.admits(&name, number))
                    && let Err(error) = Device::open(library, device).and_then(|open| survey.add(open, &name, options))
                {
                    survey.unusable.push(format!("{name}: {error}"));
                }
            }
            (library.ibv_free_device_list)(list);
        }
        // Shorter names first, so that mlx5_10 follows mlx5_9.
        survey.ports.sort_by_key(|port| (port.name.len(), port.name.clone()));
        Ok(survey)
    }

    fn add(&mut self, device: Arc<Device>, name: &str, options: &Options) -> io::Result<()> {
        let mut attributes = DeviceAttr::default();
        // SAFETY: the device is open.
        check(unsafe { (device.library.ibv_query_device)(device.context.raw(), &mut attributes) }, "query it")?;
        for number in (1..=attributes.phys_port_cnt).filter(|&number| options.filter.admits(name, number)) {
            match Port::new(&device, name, number, options) {
                Ok(port) => self.ports.push(port),
                Err(error) => self.unusable.push(format!("{name}:{number}: {error}")),
            }
        }
        Ok(())
    }
}

impl Device {
    /// # Safety
    /// `device` is in a list from `library`.
    unsafe fn open(library: Library, device: *mut abi::Device) -> io::Result<Arc<Self>> {
        // SAFETY: the caller vouches for the device, and each object is paired with its destructor.
        unsafe {
            if (*device).transport_type != abi::TRANSPORT_IB {
                return Err(io::Error::other("it is neither InfiniBand nor RoCE"));
            }
            let pinning = library.guard_forks();
            let context = Owned::new((library.ibv_open_device)(device), library.ibv_close_device, "open it")?;
            let domain = (library.ibv_alloc_pd)(context.raw());
            let domain = Owned::new(domain, library.ibv_dealloc_pd, "make a protection domain")?;
            Ok(Arc::new(Self { library, pinning, domain, context }))
        }
    }

    fn gid(&self, port: u8, index: u8) -> Option<GidEntry> {
        let (mut entry, query) = (GidEntry::default(), self.library._ibv_query_gid_ex);
        // SAFETY: the device is open, and the entry has that size.
        let result =
            unsafe { query(self.context.raw(), port.into(), index.into(), &mut entry, 0, size_of_val(&entry)) };
        (result == 0 && entry.gid != [0; 16]).then_some(entry)
    }
}

impl Port {
    /// As `NCCL_IB_HCA` would name it.
    pub fn address(&self) -> String {
        format!("{}:{}", self.name, self.number)
    }

    fn new(device: &Arc<Device>, name: &str, number: u8, options: &Options) -> io::Result<Self> {
        let mut attributes = PortAttr::default();
        // SAFETY: the device is open.
        check(unsafe { (device.library.ibv_query_port)(device.context.raw(), number, &mut attributes) }, "query it")?;
        if attributes.state != abi::PORT_ACTIVE {
            return Err(io::Error::other("the port is not active"));
        }
        let gid = match options.gid_index {
            _ if attributes.link_layer != abi::LINK_LAYER_ETHERNET => {
                device.gid(number, 0).ok_or("it has no GID".into())
            }
            Some(index) => device.gid(number, index).ok_or(format!("it has no GID at NCCL_IB_GID_INDEX={index}")),
            None => (0..=u8::MAX)
                .take(attributes.gid_tbl_len as usize)
                .filter_map(|index| device.gid(number, index))
                .min_by_key(|entry| options.gid_preference.rank(entry))
                .ok_or("it has no GID, so its interface has no address in this network namespace".into()),
        };
        let (name, device, gid) = (name.to_owned(), device.clone(), gid.map_err(io::Error::other)?);
        Ok(Self { name, number, device, attributes, gid, queues: options.queues })
    }

    /// Whether it is on Ethernet rather than InfiniBand.
    pub fn is_roce(&self) -> bool {
        self.attributes.link_layer == abi::LINK_LAYER_ETHERNET
    }

    /// Its line rate in gigabits a second. Width and speed are each one bit, whose position indexes a table.
    pub fn gigabits(&self) -> f64 {
        let pick = |table: &[f64], bit: u8| *table.get(bit.trailing_zeros() as usize).unwrap_or(&table[0]);
        let lanes = pick(&[1.0, 4.0, 8.0, 12.0, 2.0], self.attributes.active_width);
        lanes * pick(&[2.5, 5.0, 10.0, 10.0, 14.0, 25.0, 50.0, 100.0], self.attributes.active_speed)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{} (", self.name, self.number)?;
        if self.is_roce() {
            let version = if self.gid.gid_type == abi::GID_TYPE_ROCE_V2 { 2 } else { 1 };
            write!(f, "RoCE v{version}, GID {} {}", self.gid.gid_index, Ipv6Addr::from(self.gid.gid).to_canonical())?;
        } else {
            write!(f, "InfiniBand, LID {}", self.attributes.lid)?;
        }
        write!(f, ", {} Gb/s, MTU {})", self.gigabits(), 128 << self.attributes.active_mtu.min(abi::MTU_4096))
    }
}
