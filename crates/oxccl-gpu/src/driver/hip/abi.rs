//! The part of `hip_runtime_api.h` that is used, under HIP's own names. It is the same in ROCm 6 and 7.
//!
//! The macros also write each declaration as an assertion in C++, which a test compiles against the real header.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals, dead_code)]

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

use crate::driver::Result;
use crate::driver::library::Library;

macro_rules! types {
    ($($($name:ident),+ = $type:ty;)*) => {
        $($(pub type $name = $type;)+)*
        const SIZES: &[(&str, usize)] = &[$($((stringify!($name), size_of::<$name>()),)+)*];
    };
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*
        const VALUES: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

/// A field whose name starts with an underscore stands for others that are not used.
macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy, bytemuck::Zeroable)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type,)* }
        )*
        /// Each struct's size, and each field's offset and size.
        const LAYOUTS: &[(&str, usize, &[(&str, usize, usize)])] = &[$((
            stringify!($name),
            size_of::<$name>(),
            &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        )),*];
    };
}

macro_rules! functions {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> functions!(@ $($result)?),)*
        }

        impl Functions {
            /// # Safety
            ///
            /// The library is HIP's runtime.
            pub(super) unsafe fn find(library: Library) -> Result<Self> {
                // SAFETY: the types are those of the header.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }
        }

        /// The table of those functions in the caller's scope that have these names.
        #[cfg(feature = "host-driver")]
        macro_rules! functions_in_scope {
            () => { Functions { $($name),* } };
        }
        #[cfg(feature = "host-driver")]
        pub(super) use functions_in_scope;

        /// Each function's result, and then its parameters.
        const SIGNATURES: &[(&str, &[&str])] =
            &[$((stringify!($name), &[functions!(@@ $($result)?), $(stringify!($parameter)),*])),*];
    };
    (@) => { hipError_t };
    (@ $result:ty) => { $result };
    (@@) => { "hipError_t" };
    (@@ $result:ty) => { stringify!($result) };
}

types! {
    hipStream_t, hipEvent_t, hipModule_t, hipFunction_t, hipGraph_t, hipGraphExec_t, hipGraphNode_t = usize;
    hipUserObject_t, hipMemGenericAllocationHandle_t = usize;
    hipError_t, hipDevice_t, hipDeviceAttribute_t, hipDeviceP2PAttr, hipMemcpyKind, hipMemAllocationHandleType = c_int;
    hipStreamCaptureMode, hipStreamCaptureStatus = c_int;
    hipHostFn_t = unsafe extern "C" fn(*mut c_void);
}

constants! {
    hipSuccess: hipError_t = 0;
    hipErrorInvalidValue: hipError_t = 1;
    hipErrorNoDevice: hipError_t = 100;
    hipErrorNotReady: hipError_t = 600;
    hipErrorPeerAccessAlreadyEnabled: hipError_t = 704;
    hipDeviceAttributeMemoryBusWidth: hipDeviceAttribute_t = 59;
    hipDeviceAttributeMemoryClockRate: hipDeviceAttribute_t = 60;
    hipDeviceAttributeMultiprocessorCount: hipDeviceAttribute_t = 63;
    hipDeviceAttributePageableMemoryAccess: hipDeviceAttribute_t = 65;
    hipDeviceAttributeVirtualMemoryManagementSupported: hipDeviceAttribute_t = 89;
    hipDevP2PAttrNativeAtomicSupported: hipDeviceP2PAttr = 2;
    hipDeviceMallocDefault: c_uint = 0;
    hipDeviceMallocUncached: c_uint = 3;
    hipIpcMemLazyEnablePeerAccess: c_uint = 1;
    hipHostRegisterPortable: c_uint = 1;
    hipHostRegisterMapped: c_uint = 2;
    hipMemoryTypeUnregistered: c_int = 0;
    hipMemoryTypeHost: c_int = 1;
    hipMemoryTypeDevice: c_int = 2;
    hipMemAllocationTypePinned: c_int = 1;
    hipMemHandleTypePosixFileDescriptor: hipMemAllocationHandleType = 1;
    hipMemLocationTypeDevice: c_int = 1;
    hipMemAccessFlagsProtReadWrite: c_int = 3;
    hipMemcpyDefault: hipMemcpyKind = 4;
    hipMemcpyDeviceToDeviceNoCU: hipMemcpyKind = 1024;
    hipStreamNonBlocking: c_uint = 1;
    hipEventDisableTiming: c_uint = 2;
    hipStreamCaptureModeGlobal: hipStreamCaptureMode = 0;
    hipStreamCaptureModeRelaxed: hipStreamCaptureMode = 2;
    hipStreamCaptureStatusNone: hipStreamCaptureStatus = 0;
    hipStreamCaptureStatusActive: hipStreamCaptureStatus = 1;
    hipStreamSetCaptureDependencies: c_uint = 1;
    hipUserObjectNoDestructorSync: c_uint = 1;
    hipGraphUserObjectMove: c_uint = 1;
    hipStreamPerThread: hipStream_t = 2;
    HIP_LAUNCH_PARAM_BUFFER_POINTER: usize = 1;
    HIP_LAUNCH_PARAM_BUFFER_SIZE: usize = 2;
    HIP_LAUNCH_PARAM_END: usize = 3;
}

structs! {
    hipDeviceProp_t {
        name: [u8; 256],
        uuid: [u8; 16],
        _limits: [u64; 111],
        gcnArchName: [u8; 256],
        _extensions: [u64; 7],
    }
    hipPointerAttribute_t {
        r#type: c_int,
        device: c_int,
        devicePointer: u64,
        hostPointer: u64,
        isManaged: c_int,
        allocationFlags: c_uint,
    }
    hipIpcMemHandle_t {
        reserved: [u8; 64],
    }
    hipMemLocation {
        r#type: c_int,
        id: c_int,
    }
    hipMemAllocationProp {
        r#type: c_int,
        requestedHandleType: hipMemAllocationHandleType,
        location: hipMemLocation,
        win32HandleMetaData: usize,
        allocFlags: [u8; 4],
    }
    hipMemAccessDesc {
        location: hipMemLocation,
        flags: c_int,
    }
}

functions! {
    hipInit(c_uint);
    hipGetErrorName(hipError_t) -> *const c_char;
    hipGetErrorString(hipError_t) -> *const c_char;
    hipGetLastError();
    hipGetDeviceCount(*mut c_int);
    hipGetDevice(*mut c_int);
    hipSetDevice(c_int);
    hipGetDevicePropertiesR0600(*mut hipDeviceProp_t, c_int);
    hipDeviceGetAttribute(*mut c_int, hipDeviceAttribute_t, c_int);
    hipDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    hipDeviceCanAccessPeer(*mut c_int, c_int, c_int);
    hipDeviceGetP2PAttribute(*mut c_int, hipDeviceP2PAttr, c_int, c_int);
    hipDeviceEnablePeerAccess(c_int, c_uint);
    hipDeviceSynchronize();

    hipModuleLoadData(*mut hipModule_t, *const c_void);
    hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char);
    hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, hipFunction_t, c_int, usize);
    hipModuleLaunchKernel(
        hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t, *mut *mut c_void,
        *mut *mut c_void
    );

    hipExtMallocWithFlags(*mut *mut c_void, usize, c_uint);
    hipFree(*mut c_void);
    hipIpcGetMemHandle(*mut hipIpcMemHandle_t, *mut c_void);
    hipIpcOpenMemHandle(*mut *mut c_void, hipIpcMemHandle_t, c_uint);
    hipIpcCloseMemHandle(*mut c_void);
    hipMemCreate(*mut hipMemGenericAllocationHandle_t, usize, *const hipMemAllocationProp, c_ulonglong);
    hipMemRelease(hipMemGenericAllocationHandle_t);
    hipMemExportToShareableHandle(*mut c_void, hipMemGenericAllocationHandle_t, hipMemAllocationHandleType, c_ulonglong);
    hipMemImportFromShareableHandle(*mut hipMemGenericAllocationHandle_t, *mut c_void, hipMemAllocationHandleType);
    hipMemAddressReserve(*mut *mut c_void, usize, usize, *mut c_void, c_ulonglong);
    hipMemAddressFree(*mut c_void, usize);
    hipMemMap(*mut c_void, usize, usize, hipMemGenericAllocationHandle_t, c_ulonglong);
    hipMemSetAccess(*mut c_void, usize, *const hipMemAccessDesc, usize);
    hipMemUnmap(*mut c_void, usize);
    hipHostRegister(*mut c_void, usize, c_uint);
    hipHostGetDevicePointer(*mut *mut c_void, *mut c_void, c_uint);
    hipHostUnregister(*mut c_void);
    hipPointerGetAttributes(*mut hipPointerAttribute_t, *const c_void);
    hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t);
    hipMemsetAsync(*mut c_void, c_int, usize, hipStream_t);

    hipStreamCreateWithPriority(*mut hipStream_t, c_uint, c_int);
    hipStreamQuery(hipStream_t);
    hipStreamSynchronize(hipStream_t);
    hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint);
    hipStreamWriteValue32(hipStream_t, *mut c_void, u32, c_uint);
    hipStreamWriteValue64(hipStream_t, *mut c_void, u64, c_uint);
    hipEventCreateWithFlags(*mut hipEvent_t, c_uint);
    hipEventDestroy(hipEvent_t);
    hipEventRecord(hipEvent_t, hipStream_t);

    hipThreadExchangeStreamCaptureMode(*mut hipStreamCaptureMode);
    hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode);
    hipStreamEndCapture(hipStream_t, *mut hipGraph_t);
    hipStreamGetCaptureInfo_v2(
        hipStream_t, *mut hipStreamCaptureStatus, *mut c_ulonglong, *mut hipGraph_t, *mut *const hipGraphNode_t, *mut usize
    );
    hipStreamUpdateCaptureDependencies(hipStream_t, *mut hipGraphNode_t, usize, c_uint);
    hipGraphCreate(*mut hipGraph_t, c_uint);
    hipGraphAddEventWaitNode(*mut hipGraphNode_t, hipGraph_t, *const hipGraphNode_t, usize, hipEvent_t);
    hipGraphAddEventRecordNode(*mut hipGraphNode_t, hipGraph_t, *const hipGraphNode_t, usize, hipEvent_t);
    hipUserObjectCreate(*mut hipUserObject_t, *mut c_void, hipHostFn_t, c_uint, c_uint);
    hipUserObjectRelease(hipUserObject_t, c_uint);
    hipGraphRetainUserObject(hipGraph_t, hipUserObject_t, c_uint, c_uint);
    hipGraphInstantiateWithFlags(*mut hipGraphExec_t, hipGraph_t, c_ulonglong);
    hipGraphLaunch(hipGraphExec_t, hipStream_t);
    hipGraphDestroy(hipGraph_t);
    hipGraphExecDestroy(hipGraphExec_t);
}

/// C++ that clang compiles only if all of the above agrees with HIP's header.
#[cfg(feature = "host-driver")]
pub fn assertions() -> String {
    fn in_c(rust: &str) -> String {
        match (rust.strip_prefix("*mut"), rust.strip_prefix("*const")) {
            (Some(target), _) => format!("{}*", in_c(target.trim())),
            (_, Some(target)) => format!("{} const*", in_c(target.trim())),
            _ => rust.into(),
        }
    }
    let sizes = SIZES.iter().copied().chain(LAYOUTS.iter().map(|&(name, size, _)| (name, size)));
    let sizes = sizes.map(|(name, size)| format!("sizeof({name}) == {size}"));
    let fields = LAYOUTS.iter().flat_map(|&(name, _, fields)| {
        fields.iter().filter(|(field, ..)| !field.starts_with('_')).map(move |&(field, offset, size)| {
            let field = field.trim_start_matches("r#");
            format!("offsetof({name}, {field}) == {offset} && sizeof({name}::{field}) == {size}")
        })
    });
    let signatures = SIGNATURES.iter().map(|&(name, types)| {
        let types: Vec<_> = types.iter().map(|rust| in_c(rust)).collect();
        format!("sizeof(static_cast<{} (*)({})>({name}))", types[0], types[1..].join(", "))
    });
    // Some constants are pointers, whose values only this way of folding reveals.
    let values = VALUES.iter().map(|(name, value)| format!("__builtin_constant_p(0) ? (long)({name}) == {value} : 0"));
    let preamble = "#include <stddef.h>\n#include <hip/hip_runtime_api.h>\nusing c_void = void; using c_char = char; \
                    using c_int = int; using c_uint = unsigned; using usize = size_t; using u32 = unsigned; \
                    using c_ulonglong = unsigned long long; using u64 = uint64_t;\n";
    let claims = sizes.chain(fields).chain(signatures).chain(values);
    claims.fold(preamble.into(), |text: String, claim| text + &format!("static_assert({claim});\n"))
}
