//! The nine labels of the first release, from before there was a catalogue of them.

use crate::{Label, Process};

pub mod label_keys {
    use crate::Label;

    #[deprecated(note = "use `Label::attribute`")]
    pub const PROCESS_NAME: &str = Label::Name.attribute();
    #[deprecated(note = "use `Label::attribute`")]
    pub const SCRIPT: &str = Label::Script.attribute();
    #[deprecated(note = "use `Label::attribute`")]
    pub const USER: &str = Label::User.attribute();
    #[deprecated(note = "use `Label::attribute`")]
    pub const CONTAINER: &str = Label::ContainerId.attribute();
    #[deprecated(note = "use `Label::attribute`")]
    pub const POD_UID: &str = Label::PodUid.attribute();
    #[deprecated(note = "use `Label::attribute`")]
    pub const POD: &str = Label::Pod.attribute();
    #[deprecated(note = "use `Label::attribute`")]
    pub const NAMESPACE: &str = Label::Namespace.attribute();
    #[deprecated(note = "use `Label::attribute`")]
    pub const SLURM_JOB: &str = Label::SlurmJob.attribute();
    #[deprecated(note = "use `Label::attribute`")]
    pub const MIG_UUID: &str = Label::MigUuid.attribute();
}

/// The attribute of each of a process's texts, to read or to fill.
#[deprecated(note = "use `Process::labels` and `Process::set`, which know every label")]
pub fn process_texts(process: &mut Process) -> [(&'static str, &mut Option<String>); 9] {
    [
        (Label::Name.attribute(), &mut process.name),
        (Label::Script.attribute(), &mut process.script),
        (Label::User.attribute(), &mut process.user),
        (Label::ContainerId.attribute(), &mut process.container_id),
        (Label::PodUid.attribute(), &mut process.pod_uid),
        (Label::Pod.attribute(), &mut process.pod),
        (Label::Namespace.attribute(), &mut process.namespace),
        (Label::SlurmJob.attribute(), &mut process.slurm_job),
        (Label::MigUuid.attribute(), &mut process.mig_uuid),
    ]
}
