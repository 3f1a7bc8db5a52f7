//! Reads the machine code that a compiler makes of the kernels.

use oxccl_gpu::driver::Program;

use crate::{Compile, llvm};

/// One compiler for one kind of GPU.
#[derive(Clone, Copy)]
pub struct Target {
    pub architecture: &'static str,
    pub compile: Compile,
}

/// The built-in kernels' headers and macros, around other source.
pub fn like_built_in(source: &str) -> Program<'_> {
    Program { source, ..oxccl_gpu::kernels::programs(512).remove(0).0 }
}

/// A kernel's accesses to memory, its waits for them and its barriers, each without its operands.
fn memory_operations(disassembly: &str, kernel: &str) -> Vec<String> {
    let body = disassembly.split(&format!("<{kernel}>:\n")).nth(1).unwrap_or_else(|| panic!("{kernel} is missing"));
    let instructions = body.lines().take_while(|line| !line.is_empty()).map(|line| line.split("//").next().unwrap());
    let kept = |word: &&str| ["glc", "sc0", "sc1", "vmcnt(0)", "0x0"].contains(word) || word.starts_with("scope:");
    let shorten = |instruction: &str| {
        let mut words = instruction.split_whitespace();
        words.next().into_iter().chain(words.filter(kept)).collect::<Vec<_>>().join(" ")
    };
    let matters = |short: &String| {
        ["global_", "flat_", "buffer_", "s_wait", "s_barrier"].iter().any(|start| short.starts_with(start))
    };
    instructions.map(shorten).filter(matters).collect()
}

/// The instructions that a GPU's memory model prescribes for the system's scope.
struct Prescribed {
    load: &'static str,
    store: &'static str,
    add: &'static str,
    /// What stands between earlier stores and a release, and between an acquire and later loads.
    release: &'static [&'static str],
    acquire: &'static [&'static str],
    /// A barrier behind which a wave's stores are done.
    barrier: &'static [&'static str],
    /// The write-backs and invalidates of a narrower scope.
    narrower: &'static [&'static str],
}

const WAIT: &str = "s_waitcnt vmcnt(0)";

const GFX90A: Prescribed = Prescribed {
    load: "global_load_dwordx2 glc",
    store: "global_store_dwordx2",
    add: "global_atomic_add glc",
    release: &["buffer_wbl2", WAIT],
    acquire: &[WAIT, "buffer_invl2"],
    barrier: &[WAIT, "s_barrier"],
    narrower: &[],
};

const GFX94X: Prescribed = Prescribed {
    load: "global_load_dwordx2 sc0 sc1",
    store: "global_store_dwordx2 sc0 sc1",
    add: "global_atomic_add sc0 sc1",
    release: &["buffer_wbl2 sc0 sc1", WAIT],
    acquire: &[WAIT, "buffer_inv sc0 sc1"],
    narrower: &["buffer_wbl2", "buffer_wbl2 sc0", "buffer_wbl2 sc1", "buffer_inv", "buffer_inv sc0", "buffer_inv sc1"],
    ..GFX90A
};

const GFX11: Prescribed = Prescribed {
    load: "global_load_b64 glc",
    store: "global_store_b64",
    add: "global_atomic_add_u32 glc",
    release: &["s_waitcnt_vscnt 0x0"],
    acquire: &[WAIT, "buffer_gl1_inv", "buffer_gl0_inv"],
    barrier: &["s_waitcnt_vscnt 0x0", "s_barrier"],
    narrower: &[],
};

const GFX12: Prescribed = Prescribed {
    load: "global_load_b64 scope:SCOPE_SYS",
    store: "global_store_b64 scope:SCOPE_SYS",
    add: "global_atomic_add_u32 scope:SCOPE_SYS",
    release: &["global_wb scope:SCOPE_SYS", "s_wait_storecnt 0x0"],
    acquire: &["s_wait_loadcnt 0x0", "global_inv scope:SCOPE_SYS"],
    barrier: &["s_wait_storecnt 0x0", "s_barrier_signal"],
    narrower: &["global_wb scope:SCOPE_DEV", "global_inv scope:SCOPE_DEV"],
};

impl Target {
    /// The later generations have waves of 32, and no features in their target ids.
    pub fn is_gfx9(self) -> bool {
        self.architecture.starts_with("gfx9")
    }

    pub fn build(self, program: &Program<'_>) -> Result<Vec<u8>, String> {
        (self.compile)(
            program,
            &format!("{}{}", self.architecture, if self.is_gfx9() { ":sramecc+:xnack-" } else { "" }),
        )
    }

    fn prescribed(self) -> Prescribed {
        match self.architecture {
            "gfx90a" => GFX90A,
            "gfx942" | "gfx950" => GFX94X,
            "gfx1100" => GFX11,
            _ => GFX12,
        }
    }

    pub fn check_program(self, program: &Program<'_>) {
        let binary = self.build(program).unwrap_or_else(|complaints| panic!("{complaints}"));
        let notes = llvm::inspect("llvm-readelf", "--notes", &binary);
        let values = |field| notes.lines().filter_map(move |line| Some(line.split_once(field)?.1.trim()));
        let names: Vec<_> = values(".symbol:").map(|symbol| symbol.trim_end_matches(".kd")).collect();
        assert!(!names.is_empty(), "{notes}");
        let wave = if self.is_gfx9() { "64" } else { "32" };
        for (field, expected) in
            [(".private_segment_fixed_size:", "0"), (".uses_dynamic_stack:", "false"), (".wavefront_size:", wave)]
        {
            assert_eq!(values(field).collect::<Vec<_>>(), vec![expected; names.len()], "{field} of {names:?}");
        }
        let code = llvm::inspect("llvm-objdump", "-d", &binary);
        assert!(!code.contains("_mixlo_f16") && !code.contains("_mixhi_f16"), "arithmetic is fused with a narrowing");
        for name in names {
            for operation in memory_operations(&code, name) {
                assert!(!self.prescribed().narrower.contains(&&*operation), "{name} has {operation}");
            }
        }
    }

    /// Each of the header's accesses, alone in a kernel between a plain store and a plain load.
    pub fn check_ordering(self) {
        let Prescribed { load, store, add, release, acquire, barrier, .. } = self.prescribed();
        let [plain_store, plain_load] = match self.is_gfx9() {
            true => ["global_store_byte", "global_load_ushort"],
            false => ["global_store_b8", "global_load_u16"],
        };
        let (releases, acquires) =
            ([&[plain_store], release, &[store]].concat(), [&[load], acquire, &[plain_load]].concat());
        let barrier = [&[plain_store], barrier].concat();
        let cases: [(&str, &[&str]); 11] = [
            ("kept = load_relaxed(flag)", &[load]),
            ("kept = load_acquire(flag)", &acquires),
            ("kept = load_halves_relaxed(flag).high", &[load, load]),
            ("store_relaxed(flag, 1)", &[store]),
            ("store_release(flag, 1)", &releases),
            ("store_halves_relaxed(flag, {1, 2})", &[store, store]),
            ("kept = fetch_increment(flag)", &[add]),
            ("fence_release(), store_relaxed(flag, 1)", &releases),
            ("kept = load_relaxed(flag), fence_acquire()", &acquires),
            ("__syncthreads()", &barrier),
            ("kept = __syncthreads_or(threadIdx.x == flag)", &barrier),
        ];
        let kernels = cases.iter().enumerate().map(|(index, (statement, _))| {
            format!(
                "OXCCL_KERNEL(case_{index}, Pack) {{ u64 data = args.low + 8 * threadIdx.x, flag = args.high, kept = 0;
                   store(data, u8(flag)); {statement}; store(data + 4, u32(kept + load<u16>(data + 2))); }}\n"
            )
        });
        let is_fnuz = self.architecture == "gfx942";
        let source =
            format!("#include \"platform.h\"\nusing namespace oxccl;\nstatic_assert(kFp8IsFnuz == {is_fnuz});\n");
        let binary = self.build(&like_built_in(&(source + &kernels.collect::<String>()))).unwrap();
        let code = llvm::inspect("llvm-objdump", "-d", &binary);
        for (index, (statement, expected)) in cases.into_iter().enumerate() {
            let operations = memory_operations(&code, &format!("case_{index}"));
            let mut rest = operations.iter();
            let is_in_order = expected.iter().all(|expected| rest.any(|found| found == expected));
            assert!(is_in_order, "`{statement}` gives {operations:?}, which lacks {expected:?}");
        }
    }

    pub fn check_ban(self) {
        let uses = [
            ("__hip_atomic_load", "(flag, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM)"),
            ("__hip_atomic_fetch_add", "(flag, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)"),
            ("__atomic_store_n", "(flag, 1, __ATOMIC_RELEASE)"),
            ("__sync_fetch_and_add", "(flag, 1)"),
        ];
        let statements: String = uses.iter().map(|(name, arguments)| format!("{name}{arguments};\n")).collect();
        let source =
            format!("#include \"platform.h\"\nextern \"C\" __global__ void kernel(int* flag) {{\n{statements}}}");
        let complaints = self.build(&like_built_in(&source)).unwrap_err();
        assert_eq!(complaints.matches("attempt to use a poisoned identifier").count(), uses.len(), "{complaints}");
        self.build(&Program { defines: Vec::new(), ..like_built_in(&source) }).expect("a user's kernel may use them");
    }
}
