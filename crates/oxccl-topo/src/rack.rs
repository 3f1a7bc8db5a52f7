//! Racks: hosts whose GPUs one NVLink or UALoE fabric joins.

use crate::{Fabric, Gpu, GpuId, Hop, Link, LinkId, Machine, Node};

impl Machine {
    /// The fabric that all of `gpus` have links into, if there is one.
    pub fn fabric_of(&self, gpus: &[GpuId]) -> Option<&Fabric> {
        let fabric = |&gpu: &GpuId| self.hop(Node::Gpu(gpu), Node::GpuSwitch).and(self.gpus[gpu.0].fabric.as_ref());
        fabric(gpus.first()?).filter(|&first| gpus.iter().all(|gpu| fabric(gpu) == Some(first)))
    }

    /// This machine with `count` more GPUs on its fabric, and their ids. They stand for those of a rack, and each is
    /// like the one of `gpus` whose link is the narrowest.
    ///
    /// # Panics
    /// Unless `gpus` [have a fabric](Self::fabric_of).
    pub fn rack(&self, gpus: &[GpuId], count: usize) -> (Self, Vec<GpuId>) {
        let with_link = |&gpu: &GpuId| Some((gpu, &self.links[self.hop(Node::Gpu(gpu), Node::GpuSwitch)?.link.0]));
        let narrowest = gpus.iter().filter_map(with_link).min_by(|a, b| a.1.bandwidth.total_cmp(&b.1.bandwidth));
        let ((like, link), mut rack) = (narrowest.expect("the GPUs have a fabric"), self.clone());
        let add = |number| {
            let gpu = GpuId(rack.gpus.len());
            let up = Hop { link: LinkId(rack.links.len()), from: Node::Gpu(gpu), to: Node::GpuSwitch };
            rack.gpus.push(Gpu { name: format!("GPU{number}"), ..self.gpus[like.0].clone() });
            rack.links.push(Link { ends: [up.from, up.to], ..link.clone() });
            [up, up.reversed()].into_iter().for_each(|hop| rack.exits.entry(hop.from).or_default().push(hop));
            gpu
        };
        let added = (0..count).map(add).collect();
        (rack, added)
    }
}
