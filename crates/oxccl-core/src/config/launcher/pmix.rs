//! Asks mpirun's PMIx server where rank 0 runs, which its variables do not say.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use libloading::Library;

const LIBRARY: &str = "libpmix.so.2";
const HOSTNAME: &CStr = c"pmix.hname";
const STRING: u16 = 3;

/// `pmix_proc_t`.
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// The start of a `pmix_value_t`, as it is if it holds a string.
#[repr(C)]
struct Value {
    kind: u16,
    string: *const c_char,
}

type Init = unsafe extern "C" fn(*mut Process, *const c_void, usize) -> c_int;
type Get = unsafe extern "C" fn(*const Process, *const c_char, *const c_void, usize, *mut *mut Value) -> c_int;
type Finalize = unsafe extern "C" fn(*const c_void, usize) -> c_int;

/// The host's name, or why it is not known.
pub fn host_of_rank_zero() -> Result<&'static String, &'static String> {
    // SAFETY: the types are those of pmix.h in versions 2 to 6, and each pointer is checked before it is read.
    static HOST: LazyLock<Result<String, String>> = LazyLock::new(|| unsafe {
        let unusable = |_| format!("{LIBRARY} cannot be loaded");
        // It starts threads, so it is never unloaded.
        let library = Box::leak(Box::new(Library::new(LIBRARY).map_err(unusable)?));
        let init = library.get::<Init>("PMIx_Init").map_err(unusable)?;
        let get = library.get::<Get>("PMIx_Get").map_err(unusable)?;
        let finalize = library.get::<Finalize>("PMIx_Finalize").map_err(unusable)?;
        let succeeded = |name, status| if status == 0 { Ok(()) } else { Err(format!("{name} gave {status}")) };

        let (mut own, mut value) = (Process { namespace: [0; 256], rank: 0 }, null_mut());
        succeeded("PMIx_Init", init(&mut own, null(), 0))?;
        let status = get(&Process { rank: 0, ..own }, HOSTNAME.as_ptr(), null(), 0, &mut value);
        // The value is left allocated: older versions free it only through a macro.
        let value = value.as_ref().filter(|value| status == 0 && value.kind == STRING && !value.string.is_null());
        let host = value.map(|value| CStr::from_ptr(value.string).to_string_lossy().into_owned());
        // PMIx counts its users, so an MPI library in this process keeps its own connection.
        finalize(null(), 0);
        succeeded("PMIx_Get", status)?;
        host.ok_or_else(|| "PMIx_Get gave no name".into())
    });
    HOST.as_ref()
}
