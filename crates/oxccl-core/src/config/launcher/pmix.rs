//! Open MPI's PMIx server, which knows where rank 0 runs and passes values between a job's ranks.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use libloading::Library;

const LIBRARY: &str = "libpmix.so.2";
const HOSTNAME: &CStr = c"pmix.hname";
const COLLECT_DATA: &[u8] = b"pmix.collect";
const SECRET: &CStr = c"oxccl.secret";
const BOOL: u16 = 1;
const STRING: u16 = 3;
const GLOBAL: u8 = 3;

/// `pmix_proc_t`.
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`, with a string's address or a flag in its first word.
#[repr(C)]
struct Value {
    kind: u16,
    data: [usize; 3],
}

/// `pmix_info_t`.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// A client of the server. PMIx counts them, so an MPI library in this process keeps its own connection.
struct Client {
    own: Process,
    get: unsafe extern "C" fn(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
}

fn succeeded(name: &str, status: c_int) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("{name} gave {status}")) }
}

impl Client {
    fn connect() -> Result<Self, String> {
        let unusable = |_| format!("{LIBRARY} cannot be loaded");
        // SAFETY: the types are those of pmix.h in versions 2 to 6.
        unsafe {
            // It starts threads, so it is never unloaded.
            let library = Box::leak(Box::new(Library::new(LIBRARY).map_err(unusable)?));
            let init: unsafe extern "C" fn(*mut Process, *const c_void, usize) -> c_int =
                *library.get("PMIx_Init").map_err(unusable)?;
            let mut own = Process { namespace: [0; 256], rank: 0 };
            succeeded("PMIx_Init", init(&mut own, null(), 0))?;
            Ok(Self {
                own,
                get: *library.get("PMIx_Get").map_err(unusable)?,
                put: *library.get("PMIx_Put").map_err(unusable)?,
                commit: *library.get("PMIx_Commit").map_err(unusable)?,
                fence: *library.get("PMIx_Fence").map_err(unusable)?,
                finalize: *library.get("PMIx_Finalize").map_err(unusable)?,
            })
        }
    }

    fn of_rank_zero(&self, key: &CStr) -> Result<String, String> {
        let mut value = null_mut();
        // SAFETY: the arguments are valid, and each pointer that comes back is checked before it is read.
        unsafe {
            succeeded("PMIx_Get", (self.get)(&Process { rank: 0, ..self.own }, key.as_ptr(), null(), 0, &mut value))?;
            // The value is left allocated: older versions free it only through a macro.
            let value = value.as_ref().filter(|value| value.kind == STRING && value.data[0] != 0);
            let text = value.map(|value| CStr::from_ptr(value.data[0] as *const c_char).to_string_lossy().into_owned());
            text.ok_or_else(|| "PMIx_Get gave no text".into())
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: it undoes this client's `PMIx_Init`.
        unsafe { (self.finalize)(null(), 0) };
    }
}

/// The host's name, or why it is not known.
pub fn host_of_rank_zero() -> Result<&'static String, &'static String> {
    static HOST: LazyLock<Result<String, String>> = LazyLock::new(|| Client::connect()?.of_rank_zero(HOSTNAME));
    HOST.as_ref()
}

/// With all ranks: the value that rank 0 gives as `own`. None if there is no PMIx to use.
pub fn share(own: Option<String>) -> Result<Option<String>, String> {
    let Ok(client) = Client::connect() else { return Ok(None) };
    let mut collect = Info { key: [0; 512], flags: 0, value: Value { kind: BOOL, data: [1, 0, 0] } };
    collect.key[..COLLECT_DATA.len()].copy_from_slice(COLLECT_DATA);
    // SAFETY: each pointer is valid for its call, and PMIx copies what it keeps.
    unsafe {
        if let Some(own) = own.and_then(|own| CString::new(own).ok()) {
            let mut value = Value { kind: STRING, data: [own.as_ptr() as usize, 0, 0] };
            succeeded("PMIx_Put", (client.put)(GLOBAL, SECRET.as_ptr(), &mut value))?;
        }
        succeeded("PMIx_Commit", (client.commit)())?;
        succeeded("PMIx_Fence", (client.fence)(null(), 0, &collect, 1))?;
    }
    client.of_rank_zero(SECRET).map(Some)
}
