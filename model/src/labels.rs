//! The catalogue of process labels: one row for each text that describes a process.
//!
//! A row gives the label its field in [`crate::Process`] and in answers, its place in the store, its attribute in the
//! export and in a fleet's queries, and, where it says so, a filter and a grouping.
//!
//! | Part of a row | Meaning |
//! |---|---|
//! | `7 SlurmJob slurm_job` | The tag that it is stored under, which is never changed or used again; its variant; its name |
//! | `attribute` | Its name in the export |
//! | `or` | The label that stands in for it, in its filter and its groups |
//! | `within` | Its values are unique only together with this label's |
//! | `omitted_if` | When answers leave it out, rather than give null |
//! | `filter` | An argument of `process-history`: how it [matches](crate::Matching), and its help |
//! | `group` | A value of `usage`'s `group_by`. A number only keeps a released discriminant |

/// Hands the rows to the macro `$define`, so that each module can make its own types from them.
macro_rules! process_labels {
    ($define:ident) => {
        $define! {
            /// Without a path.
            0 Name name, attribute "process.executable.name", or Script,
                filter Part "Only those with this in their name or script, in any letter case.";
            1 User user, attribute "process.owner", filter Whole "Only this user's.", group User = 2;
            /// The file or module that an interpreter runs.
            2 Script script, attribute "process.script";
            3 ContainerId container_id, attribute "container.id", group Container = 4;
            4 PodUid pod_uid, attribute "k8s.pod.uid";
            5 Pod pod, attribute "k8s.pod.name", or PodUid, within Namespace,
                filter Whole "Only those of this pod, by name or UID.", group Pod;
            6 Namespace namespace, attribute "k8s.namespace.name", group Namespace;
            7 SlurmJob slurm_job, attribute "slurm.job.id", filter Whole "Only those of this Slurm job.", group SlurmJob;
            /// The MIG instance that it runs in. The process itself always belongs to the physical GPU.
            8 MigUuid mig_uuid, attribute "gpu.mig.id", omitted_if "Option::is_none";
            /// The label of the `gpulore run` that it runs under.
            9 Run run, attribute "gpulore.run.label", omitted_if "Option::is_none";
            /// Tells apart the runs that have had one label.
            10 RunId run_id, attribute "gpulore.run.id", omitted_if "Option::is_none";
            /// The torchrun, mpirun or the like that started it, as `PID@START_TICKS`.
            11 Launcher launcher, attribute "process.launcher", omitted_if "Option::is_none";
            /// Its Slurm job as a task of an array, such as `2_7`.
            12 SlurmArrayTask slurm_array_task, attribute "slurm.array.task", omitted_if "Option::is_none";
            /// The Slurm account of its allocation. The store adds it where it charges usage.
            13 Account account, attribute "slurm.account", omitted_if "Option::is_none", group Account;
        }
    };
}

pub(crate) use process_labels;
