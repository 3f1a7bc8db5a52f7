//! Whether ranks on this host can use RDMA, as set-up would find.

use anyhow::{Context, Result};
use oxccl_core::raw::{NoRdma, Settings, survey_rdma};
use oxccl_transport::trial;
use oxccl_transport::verbs::Verbs;

use super::Answer::{self, Absent, Present};
use super::Finding;

pub fn finding(settings: &Settings, warnings: &mut Vec<String>) -> Finding {
    Finding::new("RDMA", probe(settings, warnings))
}

fn probe(settings: &Settings, warnings: &mut Vec<String>) -> Result<Answer> {
    let survey = match survey_rdma(settings, 1) {
        Ok(survey) => survey,
        Err(reason) => {
            if matches!(reason, NoRdma::Unusable(_)) {
                warnings.push("this host has an RDMA NIC, but its jobs will use TCP".into());
            }
            return Ok(Absent(reason.to_string()));
        }
    };
    let mut lines = Vec::new();
    for port in survey.ports {
        lines.push(format!("{port} carried a test message to itself"));
        let name = port.to_string();
        trial::alone(&Verbs::new(vec![port], None)).with_context(|| format!("{name} cannot send to itself"))?;
    }
    lines.extend(survey.unusable.iter().map(|reason| format!("not {reason}")));
    Ok(Present(lines.join("\n")))
}
