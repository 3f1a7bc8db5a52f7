//! The calls, which a communicator runs at once and a group together. `_native.pyi` documents them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use oxccl_core::raw::{Batch, Collective, DataType, label_calls};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::array::Access::{Read, Write};
use crate::array::{Borrower, Loans};
use crate::call::Work;
use crate::detached::Detached;
use crate::error::{bad_usage, raise, refusal};
use crate::site;
use crate::waiting::in_engine;

type Object<'py> = Bound<'py, PyAny>;

/// The calls so far of a group or a script.
#[derive(Default)]
pub struct Collected {
    pub work: Vec<Work>,
    pub label: Option<[String; 2]>,
    pub loans: Vec<Loans>,
}

/// The calls of a communicator or of a group.
#[pyclass(frozen, subclass, module = "oxccl")]
pub struct Collectives {
    pub comm: Detached<oxccl_core::Communicator>,
    /// A communicator lacks it. It holds something inside a group's `with`, and until a script starts.
    pub collected: Option<Mutex<Option<Collected>>>,
    /// Whether each call notes where it is made. That ends once the caller gives labels itself.
    pub notes_sites: AtomicBool,
}

impl Collectives {
    pub fn new(comm: oxccl_core::Communicator) -> Self {
        Self { comm: Detached::new(comm), collected: None, notes_sites: site::is_wanted().into() }
    }

    #[inline]
    fn issue<'a, 'py: 'a>(
        &self,
        py: Python<'py>,
        name: &'static str,
        prepare: impl FnOnce(&mut Borrower<'a, 'py>) -> PyResult<Work>,
    ) -> PyResult<()> {
        let mut borrower = Borrower::new(name, self.comm.device());
        let work = prepare(&mut borrower)?;
        if self.notes_sites.load(Relaxed) {
            self.give_label("", &site::call_site(py))?;
        }
        let Some(collected) = &self.collected else {
            // SAFETY: the borrower outlives the call.
            return in_engine(py, || unsafe { work.run(&self.comm) });
        };
        let mut collected = collected.lock();
        let Some(group) = &mut *collected else {
            drop(collected);
            return Err(bad_usage(format!("{name}: a group takes calls only inside its `with` block")));
        };
        group.work.push(work);
        group.loans.push(borrower.loans);
        Ok(())
    }

    /// Calls that are collected get theirs when they run.
    fn give_label(&self, name: &str, site: &str) -> PyResult<()> {
        match &self.collected {
            Some(collected) => collected.lock().iter_mut().for_each(|it| it.label = Some([name.into(), site.into()])),
            None => label_calls(&self.comm, name, site).map_err(raise)?,
        }
        Ok(())
    }

    /// A call on an input and an output of so many segments each, or of none where this rank does not use one.
    /// Without an `out` to write, it is in place.
    #[inline]
    fn between<'py>(
        &self,
        collective: Collective,
        (array, inputs): (&Object<'py>, usize),
        (out, outputs): (Option<&Object<'py>>, usize),
        op: Option<&str>,
        root: usize,
    ) -> PyResult<()> {
        self.issue(array.py(), collective.name(), |arrays| {
            let mut borrow = |name, object, access, segments| match segments {
                0 => Ok(None),
                _ => arrays.borrow(name, object, access).map(|array| Some((array, segments))),
            };
            let operands = match out {
                Some(out) => [borrow("array", array, Read, inputs)?, borrow("out", out, Write, outputs)?],
                None if outputs == 0 => [borrow("array", array, Read, inputs)?, None],
                None => [borrow("array", array, Write, outputs)?; 2],
            };
            Work::plain((arrays, &self.comm), collective, operands, op, root)
        })
    }

    /// The rank that a call names, and 1 if it is this one.
    fn rank_named(&self, collective: Collective, parameter: &str, rank: i64) -> PyResult<(usize, usize)> {
        let last = self.comm.size() - 1;
        let found = usize::try_from(rank).ok().filter(|&rank| rank <= last).ok_or_else(|| {
            refusal(collective.name(), format_args!("`{parameter}` is {rank}, but the ranks are 0 to {last}"))
        })?;
        Ok((found, usize::from(found == self.comm.rank())))
    }
}

#[pymethods]
impl Collectives {
    #[getter]
    fn rank(&self) -> usize {
        self.comm.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.comm.size()
    }

    #[pyo3(signature = (name, site = ""))]
    fn label(&self, name: &str, site: &str) -> PyResult<()> {
        self.notes_sites.store(false, Relaxed);
        self.give_label(name, site)
    }

    #[pyo3(signature = (array, out = None, *, op = "sum"))]
    fn all_reduce<'py>(&self, array: &Object<'py>, out: Option<&Object<'py>>, op: &str) -> PyResult<()> {
        self.between(Collective::AllReduce, (array, 1), (out, 1), Some(op), 0)
    }

    #[pyo3(signature = (array, out = None, *, residual, weight, eps, fp8 = None, scales_by_column = false))]
    #[allow(clippy::too_many_arguments)]
    fn all_reduce_rms_norm<'py>(
        &self,
        array: &Object<'py>,
        out: Option<&Object<'py>>,
        residual: &Object<'py>,
        weight: &Object<'py>,
        eps: f32,
        fp8: Option<(Object<'py>, Object<'py>)>,
        scales_by_column: bool,
    ) -> PyResult<()> {
        self.issue(array.py(), "all_reduce_rms_norm", |arrays| {
            let input = arrays.borrow("array", array, if out.is_some() { Read } else { Write })?;
            let output = out.map_or(Ok(input), |out| arrays.borrow("out", out, Write))?;
            let (residual, weight) =
                (arrays.borrow("residual", residual, Write)?, arrays.borrow("weight", weight, Read)?);
            arrays.mixes_types = true;
            let mut outputs = None;
            if let Some((values, scales)) = &fp8 {
                let (values, scales) =
                    (arrays.borrow("fp8[0]", values, Write)?, arrays.borrow("fp8[1]", scales, Write)?);
                arrays.expect_type(&values, DataType::F8E4M3, &self.comm)?;
                arrays.expect_type(&scales, DataType::F32, &self.comm)?;
                outputs = Some(([values, scales], scales_by_column));
            }
            Work::rms_norm(arrays, [input, residual, output], weight, eps, outputs)
        })
    }

    #[pyo3(signature = (array, out = None, *, root, op = "sum"))]
    fn reduce<'py>(&self, array: &Object<'py>, out: Option<&Object<'py>>, root: i64, op: &str) -> PyResult<()> {
        let (root, at_root) = self.rank_named(Collective::Reduce, "root", root)?;
        self.between(Collective::Reduce, (array, 1), (out, at_root), Some(op), root)
    }

    #[pyo3(signature = (array, *, root))]
    fn broadcast(&self, array: &Object<'_>, root: i64) -> PyResult<()> {
        let (root, _) = self.rank_named(Collective::Broadcast, "root", root)?;
        self.between(Collective::Broadcast, (array, 1), (None, 1), None, root)
    }

    fn all_gather<'py>(&self, array: &Object<'py>, out: &Object<'py>) -> PyResult<()> {
        self.between(Collective::AllGather, (array, 1), (Some(out), self.size()), None, 0)
    }

    #[pyo3(signature = (array, out, *, op = "sum"))]
    fn reduce_scatter<'py>(&self, array: &Object<'py>, out: &Object<'py>, op: &str) -> PyResult<()> {
        self.between(Collective::ReduceScatter, (array, self.size()), (Some(out), 1), Some(op), 0)
    }

    fn all_to_all<'py>(&self, array: &Object<'py>, out: &Object<'py>) -> PyResult<()> {
        self.between(Collective::AllToAll, (array, self.size()), (Some(out), self.size()), None, 0)
    }

    #[pyo3(signature = (array, out, *, send_counts, recv_counts))]
    fn all_to_all_v<'py>(
        &self,
        array: &Object<'py>,
        out: &Object<'py>,
        send_counts: Vec<usize>,
        recv_counts: Vec<usize>,
    ) -> PyResult<()> {
        self.issue(array.py(), "all_to_all_v", |arrays| {
            let (array, out) = (arrays.borrow("array", array, Read)?, arrays.borrow("out", out, Write)?);
            Work::all_to_all_v(arrays, [(array, &send_counts), (out, &recv_counts)])
        })
    }

    #[pyo3(signature = (array, out, *, root))]
    fn gather<'py>(&self, array: &Object<'py>, out: &Object<'py>, root: i64) -> PyResult<()> {
        let (root, at_root) = self.rank_named(Collective::Gather, "root", root)?;
        self.between(Collective::Gather, (array, 1), (Some(out), at_root * self.size()), None, root)
    }

    #[pyo3(signature = (array, out, *, root))]
    fn scatter<'py>(&self, array: &Object<'py>, out: &Object<'py>, root: i64) -> PyResult<()> {
        let (root, at_root) = self.rank_named(Collective::Scatter, "root", root)?;
        self.between(Collective::Scatter, (array, at_root * self.size()), (Some(out), 1), None, root)
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.issue(py, "barrier", |arrays| Work::plain((arrays, &self.comm), Collective::Barrier, [None; 2], None, 0))
    }

    fn send(&self, array: &Object<'_>, peer: i64) -> PyResult<()> {
        let (peer, _) = self.rank_named(Collective::Send, "peer", peer)?;
        self.between(Collective::Send, (array, 1), (None, 0), None, peer)
    }

    fn recv(&self, array: &Object<'_>, peer: i64) -> PyResult<()> {
        let (peer, _) = self.rank_named(Collective::Recv, "peer", peer)?;
        self.between(Collective::Recv, (array, 0), (None, 1), None, peer)
    }
}

/// Calls that run together when its `with` block ends.
#[pyclass(frozen, extends = Collectives, module = "oxccl")]
pub struct Group;

impl Group {
    pub fn of(parent: &Collectives) -> PyClassInitializer<Self> {
        let (comm, notes_sites) = (Detached::new(parent.comm.clone()), parent.notes_sites.load(Relaxed).into());
        PyClassInitializer::from(Collectives { comm, collected: Some(Mutex::default()), notes_sites })
            .add_subclass(Self)
    }

    fn collected<'a>(this: &'a Bound<'_, Self>) -> &'a Mutex<Option<Collected>> {
        this.as_super().get().collected.as_ref().expect("a group collects")
    }
}

#[pymethods]
impl Group {
    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        Self::collected(&this).lock().get_or_insert_default();
        this
    }

    fn __exit__(this: &Bound<'_, Self>, raised: &Object<'_>, _value: &Object<'_>, _trace: &Object<'_>) -> PyResult<()> {
        let collected = Self::collected(this).lock().take();
        let Some(Collected { work, label, loans: _loans }) = collected.filter(|_| raised.is_none()) else {
            return Ok(());
        };
        let comm = &this.as_super().get().comm;
        label.map_or(Ok(()), |[name, site]| label_calls(comm, &name, &site)).map_err(raise)?;
        // SAFETY: the loans outlive the calls.
        in_engine(this.py(), || unsafe {
            Batch::with_spare(|batch| work.iter().try_for_each(|work| work.push(comm, batch)))
        })
    }
}
