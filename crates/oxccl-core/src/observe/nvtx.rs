//! Ranges for a tool such as Nsight Systems. NVTX has no library: the tool names its own, which fills in our tables.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Acquire;

use libloading::Library;

const VERSION: u32 = 3;
/// The number of entries of each module, from module 1 on.
const MODULE_SIZES: [usize; 6] = [16, 9, 15, 7, 16, 7];
const MOST_ENTRIES: usize = 16;
/// In the first module.
const RANGE_PUSH: usize = 9;
const RANGE_POP: usize = 11;

type Slot = AtomicPtr<c_void>;
static SLOTS: [[Slot; MOST_ENTRIES]; 6] = [const { [const { Slot::new(null_mut()) }; MOST_ENTRIES] }; 6];

#[derive(Clone, Copy)]
pub struct Nvtx {
    push: unsafe extern "C" fn(*const c_char) -> c_int,
    pop: unsafe extern "C" fn() -> c_int,
}

impl Nvtx {
    /// If a tool is attached to this process.
    pub fn get() -> Option<Self> {
        static NVTX: LazyLock<Option<Nvtx>> = LazyLock::new(Nvtx::attach);
        *NVTX
    }

    fn attach() -> Option<Self> {
        type Initialize = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int;
        let path = std::env::var_os("NVTX_INJECTION64_PATH").filter(|path| !path.is_empty())?;
        // SAFETY: the tool has put its library there to be run, and the types are those of NVTX's headers.
        unsafe {
            let library = Library::new(&path).inspect_err(|error| tracing::info!("no NVTX ranges: {error}")).ok()?;
            let initialize = *Box::leak(Box::new(library)).get::<Initialize>(b"InitializeInjectionNvtx2").ok()?;
            if initialize(export_table) == 0 {
                return None;
            }
            let [push, pop] = [RANGE_PUSH, RANGE_POP].map(|entry| SLOTS[0][entry].load(Acquire));
            let push = std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn(*const c_char) -> c_int>>(push)?;
            Some(Self { push, pop: std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn() -> c_int>>(pop)? })
        }
    }

    pub fn push(self, text: String) {
        // SAFETY: the tool copies the text.
        unsafe { (self.push)(CString::new(text).unwrap_or_default().as_ptr()) };
    }

    /// On the thread that has pushed.
    pub fn pop(self) {
        // SAFETY: always sound.
        unsafe { (self.pop)() };
    }
}

extern "C" fn export_table(id: u32) -> *const c_void {
    #[repr(C)]
    struct Callbacks(usize, unsafe extern "C" fn(c_uint, *mut *const Option<&'static Slot>, *mut c_uint) -> c_int);
    #[repr(C)]
    struct VersionInfo(usize, u32, u32, extern "C" fn(u32));
    extern "C" fn take_tools_version(_: u32) {}
    static CALLBACKS: Callbacks = Callbacks(size_of::<Callbacks>(), module_table);
    static VERSION_INFO: VersionInfo = VersionInfo(size_of::<VersionInfo>(), VERSION, 0, take_tools_version);
    match id {
        1 => (&raw const CALLBACKS).cast(),
        3 => (&raw const VERSION_INFO).cast(),
        _ => std::ptr::null(),
    }
}

unsafe extern "C" fn module_table(
    module: c_uint,
    table: *mut *const Option<&'static Slot>,
    size: *mut c_uint,
) -> c_int {
    /// A table has a null before its entries, and one after.
    static TABLES: LazyLock<[[Option<&Slot>; MOST_ENTRIES + 1]; 6]> = LazyLock::new(|| {
        let slot = |module: usize, entry| (1..MODULE_SIZES[module]).contains(&entry).then(|| &SLOTS[module][entry]);
        std::array::from_fn(|module| std::array::from_fn(|entry| slot(module, entry)))
    });
    let Some(index) = (module as usize).checked_sub(1).filter(|&index| index < TABLES.len()) else { return 0 };
    // SAFETY: the tool gives places to write to, or nulls.
    unsafe {
        table.as_mut().into_iter().for_each(|table| *table = TABLES[index].as_ptr());
        size.as_mut().into_iter().for_each(|size| *size = MODULE_SIZES[index] as c_uint);
    }
    1
}
