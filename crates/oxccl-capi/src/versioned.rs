//! The structs that grow from release to release. A caller's may be shorter or longer than ours.

use std::ffi::{c_char, c_int};

use crate::error::{Error, Result};
use crate::pointer::In;

/// `NCCL_CONFIG_UNDEF_INT`.
pub const UNDEFINED: c_int = c_int::MIN;

/// The release of NCCL whose interface this is. Clients switch features on it.
pub const NCCL_VERSION: u32 = 23207;

pub const API_MAGIC: u32 = 0xcafe_beef;
const CTA_POLICY_ZERO: c_int = 2;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Header {
    size: usize,
    pub magic: u32,
    pub version: u32,
}

/// The start of a versioned struct, as far as oxccl has a use for it.
///
/// # Safety
/// It must be `repr(C)`, start with a [`Header`], and be valid whatever its bits.
pub unsafe trait Body: Copy {
    /// The macro that fills the header.
    const INITIALIZER: &str;
    const MAGICS: &[u32] = &[API_MAGIC];
    /// Stands in for the fields that the caller's release lacks.
    fn blank() -> Self;
    /// How much of it a release has. The size in the header may count padding where a later field lies.
    fn bytes_in(_version: u32) -> usize {
        size_of::<Self>()
    }
}

/// A pointer to the caller's struct. Only C makes these, and it vouches for the size in the header.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Versioned<T>(*mut T);

impl<T: Body> Versioned<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    /// None for a null pointer.
    pub fn read(self, name: &str) -> Result<Option<T>> {
        if self.0.is_null() {
            return Ok(None);
        }
        let (mut body, bytes) = (T::blank(), self.shared_bytes(name)?);
        // SAFETY: both structs have that many bytes, and any bits are valid.
        unsafe { (&raw mut body).cast::<u8>().copy_from(self.0.cast(), bytes) };
        Ok(Some(body))
    }

    /// Fills the fields that both sides know, and leaves the header as it is.
    pub fn write(self, name: &str, body: &T) -> Result<()> {
        let (start, end) = (size_of::<Header>(), self.shared_bytes(name)?);
        // SAFETY: both structs have `end` bytes, which is at least `start`.
        unsafe {
            self.0.cast::<u8>().add(start).copy_from(std::ptr::from_ref(body).cast::<u8>().add(start), end - start)
        };
        Ok(())
    }

    fn shared_bytes(self, name: &str) -> Result<usize> {
        if self.0.is_null() {
            return Err(Error::null(name));
        }
        // SAFETY: every release's struct starts with the header.
        let header = unsafe { self.0.cast::<Header>().read_unaligned() };
        if !T::MAGICS.contains(&header.magic)
            || header.size < size_of::<Header>()
            || !header.size.is_multiple_of(align_of::<T>())
        {
            return Err(Error::argument(format!("{name} was not initialised with {}", T::INITIALIZER)));
        }
        Ok(header.size.min(T::bytes_in(header.version)))
    }
}

/// A config's `maxCTAs`, if it is set.
pub fn max_blocks(least: c_int, most: c_int) -> Result<Option<usize>> {
    match (least.max(1), most) {
        (_, UNDEFINED) => Ok(None),
        (least, _) if most < least => Err(Error::range("config.maxCTAs", most, format_args!("at least {least}"))),
        _ => Ok(Some(most as usize)),
    }
}

/// Whether a config's `CTAPolicy` asks for the copy engines, if it is set.
pub fn wants_copy_engines(policy: c_int) -> Result<Option<bool>> {
    match policy {
        UNDEFINED => Ok(None),
        0..=3 => Ok(Some(policy & CTA_POLICY_ZERO != 0)),
        _ => Err(Error::range("config.CTAPolicy", policy, "0 to 3")),
    }
}

/// `ncclConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CommConfig {
    header: Header,
    pub blocking: c_int,
    cluster_size: c_int,
    pub min_blocks: c_int,
    pub max_blocks: c_int,
    pub network: In<c_char>,
    split_share: c_int,
    traffic_class: c_int,
    pub name: In<c_char>,
    collnet: c_int,
    pub block_policy: c_int,
}

// SAFETY: a header, then integers and pointers.
unsafe impl Body for CommConfig {
    const INITIALIZER: &str = "NCCL_CONFIG_INITIALIZER";

    fn blank() -> Self {
        Self {
            header: Header::default(),
            blocking: UNDEFINED,
            cluster_size: UNDEFINED,
            min_blocks: UNDEFINED,
            max_blocks: UNDEFINED,
            network: In::NULL,
            split_share: UNDEFINED,
            traffic_class: UNDEFINED,
            name: In::NULL,
            collnet: UNDEFINED,
            block_policy: UNDEFINED,
        }
    }

    fn bytes_in(version: u32) -> usize {
        match version {
            ..21700 => std::mem::offset_of!(Self, cluster_size),
            21700..22700 => std::mem::offset_of!(Self, name),
            _ => size_of::<Self>(),
        }
    }
}

/// `ncclCollConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CallConfig {
    header: Header,
    extensions: usize,
    pub min_blocks: c_int,
    pub max_blocks: c_int,
    block_hints: [c_int; 2],
    pub algorithms: In<c_char>,
    pub forces_algorithms: c_int,
    pub block_policy: c_int,
    profiler_tag: u64,
    pub launch_event: usize,
}

// SAFETY: a header, then integers and pointers.
unsafe impl Body for CallConfig {
    const INITIALIZER: &str = "NCCL_COLLCONFIG_INITIALIZER";

    fn blank() -> Self {
        Self {
            header: Header::default(),
            extensions: 0,
            min_blocks: UNDEFINED,
            max_blocks: UNDEFINED,
            block_hints: [UNDEFINED; 2],
            algorithms: In::NULL,
            forces_algorithms: 1,
            block_policy: UNDEFINED,
            profiler_tag: 0,
            launch_event: 0,
        }
    }
}

/// `ncclSimInfo_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Simulation {
    pub header: Header,
    pub microseconds: f32,
}

// SAFETY: a header and a float.
unsafe impl Body for Simulation {
    const INITIALIZER: &str = "NCCL_SIM_INFO_INITIALIZER";
    const MAGICS: &[u32] = &[0x7468_5283];

    fn blank() -> Self {
        Self::default()
    }
}

/// `ncclEncryptionConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Encryption {
    header: Header,
    pub mode: c_int,
    pub key: In<c_char>,
}

// SAFETY: a header, an integer and a pointer.
unsafe impl Body for Encryption {
    const INITIALIZER: &str = "NCCL_ENCRYPTION_CONFIG_INITIALIZER";

    fn blank() -> Self {
        Self { header: Header::default(), mode: 0, key: In::NULL }
    }
}

/// `ncclCommProperties_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Properties {
    pub header: Header,
    pub rank: c_int,
    pub size: c_int,
    pub cuda_device: c_int,
    pub nvml_device: c_int,
    pub has_device_api: u8,
    pub has_multimem: u8,
    /// Where the first releases of 2.29 have the type.
    pub no_gin_type: [u8; 2],
    pub gin_type: c_int,
    pub lsa_teams: c_int,
    pub has_one_sided_calls: u8,
    pub railed_gin_type: c_int,
    pub hash: u64,
    pub least_gin_stride: c_int,
    pub gin_connection: c_int,
    pub gin_support: [[u8; 32]; 2],
    pub device_comm_bytes: usize,
    pub cft: [u8; 8],
}

// SAFETY: a header, then integers.
unsafe impl Body for Properties {
    const INITIALIZER: &str = "NCCL_COMM_PROPERTIES_INITIALIZER";
    const MAGICS: &[u32] = &[API_MAGIC, oxccl_core::raw::device_abi::MAGIC];

    fn blank() -> Self {
        Self::default()
    }
}
