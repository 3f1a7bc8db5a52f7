//! HIP's functions on the host test driver, so that this back end's own code runs in tests: on eight MI300s with waves
//! of 64 and FNUZ. It has the quirks that HIP's source shows, and so shows nothing that a wrong reading would hide.
#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

mod memory;
pub mod sdma;
mod streams;

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::{Arc, OnceLock};

use self::memory::*;
use self::streams::*;
use super::abi::*;
use super::runtime::Runtime;
use super::{Hip, Support, Version};
use crate::driver::host::{self, HostOptions};
use crate::driver::{Compiled, Device, Driver, Kernel, Launch, Program, Result, Stream};

const TARGET: &str = "gfx942:sramecc+:xnack-";

/// What to stand in for.
#[derive(Clone, Debug)]
pub struct Options {
    /// The machine, whose waves become 64 wide.
    pub host: HostOptions,
    /// The release whose ways it has.
    pub version: Version,
    /// A kernel whose launches do nothing.
    pub broken_kernel: Option<&'static str>,
}

struct StandIn {
    options: Options,
    host: Arc<dyn Driver>,
    runtime: Runtime,
}

static STAND_IN: OnceLock<StandIn> = OnceLock::new();

thread_local!(static CAPTURE_MODE: Cell<hipStreamCaptureMode> = const { Cell::new(hipStreamCaptureModeGlobal) });

/// The HIP driver on the stand-in. A process has one, with the options of the first call.
pub fn load(options: Options) -> Arc<dyn Driver> {
    static DRIVER: OnceLock<Arc<dyn Driver>> = OnceLock::new();
    let stand_in = STAND_IN.get_or_init(|| StandIn {
        host: host::load(HostOptions { wave: 64, ..options.host.clone() }),
        runtime: Runtime {
            functions: functions(),
            export_dma_buf: Some(export_dma_buf),
            kfd: sdma::KFD,
            version: options.version,
            path: "stand-in".into(),
            compile,
        },
        options,
    });
    DRIVER.get_or_init(|| Hip::driver(&stand_in.runtime, stand_in.options.host.cache_dir.clone())).clone()
}

/// As [`super::features`], once the stand-in is loaded.
pub fn features() -> Vec<(&'static str, Result<Support>)> {
    super::features::of(&stand_in().runtime)
}

/// Each function that HIP's table has is the one of the same name here.
fn functions() -> Functions {
    super::abi::functions_in_scope!()
}

fn stand_in() -> &'static StandIn {
    STAND_IN.get().expect("the stand-in is loaded")
}

fn current() -> Arc<dyn Device> {
    let host = &stand_in().host;
    host.device(host.current_device().unwrap()).unwrap()
}

/// HIP has only a number for a failure, so the host driver's reason is logged.
fn status(outcome: Result<()>) -> hipError_t {
    outcome.inspect_err(|error| tracing::warn!("the stand-in for HIP: {error}")).map_or(hipErrorInvalidValue, |()| 0)
}

unsafe fn give<T>(output: *mut T, value: Result<T>) -> hipError_t {
    status(value.map(|value| output.write(value)))
}

/// The "machine code" is the program's text, which the host driver compiles when a kernel is looked up.
fn compile(_: &Runtime, program: &Program<'_>, _target: &str) -> Result<Compiled> {
    let defines = program.defines.join(" ") + " OXCCL_HOST_FNUZ=1";
    let headers = program.headers.iter().flat_map(|&(name, text)| [name, text]);
    let binary = ([program.source, &defines].into_iter().chain(headers).collect::<Vec<_>>().join("\x0c") + "\0").into();
    Ok(Compiled { binary, log: String::new() })
}

unsafe extern "C" fn hipModuleLoadData(module: *mut hipModule_t, image: *const c_void) -> hipError_t {
    give(module, Ok(image as usize))
}

unsafe extern "C" fn hipModuleGetFunction(
    function: *mut hipFunction_t,
    module: hipModule_t,
    name: *const c_char,
) -> hipError_t {
    let [image, name] = [module as _, name].map(|text| CStr::from_ptr(text).to_str().unwrap());
    let parts: Vec<_> = image.split('\x0c').collect();
    let headers: Vec<_> = parts[2..].chunks(2).map(|header| (header[0], header[1])).collect();
    let defines = parts[1].split_whitespace().map(String::from).collect();
    let loaded = current().load(&Program { source: parts[0], headers: &headers, defines }, &[name]);
    give(function, loaded.map(|found| if stand_in().options.broken_kernel == Some(name) { 0 } else { found[0].0 }))
}

unsafe extern "C" fn hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: *mut c_int,
    function: hipFunction_t,
    threads: c_int,
    _: usize,
) -> hipError_t {
    give(blocks, current().resident_blocks(Kernel(function), threads as usize).map(|blocks| blocks as c_int))
}

unsafe extern "C" fn hipModuleLaunchKernel(
    function: hipFunction_t,
    blocks: c_uint,
    _: c_uint,
    _: c_uint,
    threads: c_uint,
    _: c_uint,
    _: c_uint,
    _: c_uint,
    stream: hipStream_t,
    _: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> hipError_t {
    let [first, start, third, len, last] = extra.cast::<[usize; 5]>().read();
    assert_eq!([first, third, last], [1, 2, 3]);
    let argument = std::slice::from_raw_parts(start as *const u8, *(len as *const usize));
    let (kernel, blocks, threads) = (Kernel(function), blocks as usize, threads as usize);
    let launch =
        Launch { kernel, blocks, threads, argument, stream: Stream(stream), overlaps: false, padding_bytes: 0 };
    if function == 0 { hipSuccess } else { status(current().launch(&launch)) }
}

unsafe extern "C" fn hipInit(_: c_uint) -> hipError_t {
    hipSuccess
}

unsafe extern "C" fn hipGetErrorName(_: hipError_t) -> *const c_char {
    c"hipErrorStandIn".as_ptr()
}

unsafe extern "C" fn hipGetErrorString(_: hipError_t) -> *const c_char {
    c"the stand-in refused it".as_ptr()
}

unsafe extern "C" fn hipGetLastError() -> hipError_t {
    hipSuccess
}

unsafe extern "C" fn hipGetDeviceCount(count: *mut c_int) -> hipError_t {
    give(count, Ok(stand_in().options.host.devices as c_int))
}

unsafe extern "C" fn hipGetDevice(ordinal: *mut c_int) -> hipError_t {
    give(ordinal, stand_in().host.current_device().map(|ordinal| ordinal as c_int))
}

unsafe extern "C" fn hipSetDevice(ordinal: c_int) -> hipError_t {
    host::set_current_device(ordinal as usize);
    hipSuccess
}

/// Like virtual functions, its GPUs have no UUID.
unsafe extern "C" fn hipGetDevicePropertiesR0600(output: *mut hipDeviceProp_t, _: c_int) -> hipError_t {
    let mut properties: hipDeviceProp_t = bytemuck::Zeroable::zeroed();
    properties.name[..8].copy_from_slice(b"stand-in");
    properties.gcnArchName[..TARGET.len()].copy_from_slice(TARGET.as_bytes());
    give(output, Ok(properties))
}

unsafe extern "C" fn hipDeviceGetAttribute(output: *mut c_int, which: hipDeviceAttribute_t, _: c_int) -> hipError_t {
    let known = [
        (hipDeviceAttributeMultiprocessorCount, stand_in().options.host.multiprocessors as c_int),
        (hipDeviceAttributeVirtualMemoryManagementSupported, 1),
        (super::physical::FABRIC_SUPPORTED, stand_in().options.host.has_fabric.into()),
    ];
    give(output, Ok(known.into_iter().find(|&(name, _)| name == which).map_or(0, |(_, value)| value)))
}

unsafe extern "C" fn hipDeviceGetPCIBusId(text: *mut c_char, _: c_int, ordinal: c_int) -> hipError_t {
    let bus_id = stand_in().host.device(ordinal as usize).map(|device| device.info().bus_id.to_uppercase());
    status(bus_id.map(|bus_id| text.copy_from(bus_id.as_ptr().cast(), bus_id.len())))
}

unsafe extern "C" fn hipDeviceCanAccessPeer(answer: *mut c_int, from: c_int, to: c_int) -> hipError_t {
    give(answer, Ok((from != to && stand_in().options.host.peer_access).into()))
}

unsafe extern "C" fn hipDeviceGetP2PAttribute(answer: *mut c_int, _: c_int, from: c_int, to: c_int) -> hipError_t {
    if from == to { hipErrorInvalidValue } else { give(answer, Ok(1)) }
}

unsafe extern "C" fn hipDeviceEnablePeerAccess(peer: c_int, _: c_uint) -> hipError_t {
    static ENABLED: parking_lot::Mutex<Vec<[usize; 2]>> = parking_lot::Mutex::new(Vec::new());
    let (mut enabled, pair) = (ENABLED.lock(), [current().info().ordinal, peer as usize]);
    assert_ne!(pair[0], pair[1]);
    if enabled.contains(&pair) {
        return hipErrorPeerAccessAlreadyEnabled;
    }
    enabled.push(pair);
    hipSuccess
}

unsafe extern "C" fn hipThreadExchangeStreamCaptureMode(mode: *mut hipStreamCaptureMode) -> hipError_t {
    give(mode, Ok(CAPTURE_MODE.replace(*mode)))
}

/// For the calls that a capture on another thread would forbid.
fn relaxed() -> Arc<dyn Device> {
    assert_eq!(CAPTURE_MODE.get(), hipStreamCaptureModeRelaxed);
    current()
}
