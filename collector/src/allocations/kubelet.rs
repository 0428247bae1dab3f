//! `--pod-resources-socket`: the devices that the kubelet has given to each pod, from its PodResources API.

use std::path::PathBuf;
use std::time::Duration;

use gpulore_model::text::{bounded, inert, quoted, root_cause};
use gpulore_model::{JobKey, JobKind};
use http::uri::PathAndQuery;
use tokio::runtime::Runtime;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic_prost::ProstCodec;

use super::answer::{Answer, Grant};
use super::devices;
use crate::state::KnownGpu;

const LIST: &str = "/v1.PodResourcesLister/List";
const TIMEOUT: Duration = Duration::from_millis(1500);
const MAX_REPLY_BYTES: usize = 16 << 20;
/// A site may rename the resource, as in `nvidia.com/a100` or `nvidia.com/gpu.shared`.
const RESOURCE_PREFIX: &str = "nvidia.com/";
const DRA_DRIVER: &str = "gpu.nvidia.com";

// The fields of the API's messages that are used here, by their numbers.

#[derive(Clone, prost::Message)]
struct ListResponse {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<Pod>,
}

#[derive(Clone, prost::Message)]
struct Pod {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(message, repeated, tag = "3")]
    containers: Vec<Container>,
}

#[derive(Clone, prost::Message)]
struct Container {
    #[prost(message, repeated, tag = "2")]
    devices: Vec<Devices>,
    #[prost(message, repeated, tag = "5")]
    claims: Vec<Claim>,
}

#[derive(Clone, prost::Message)]
struct Devices {
    #[prost(string, tag = "1")]
    resource_name: String,
    #[prost(string, repeated, tag = "2")]
    ids: Vec<String>,
}

#[derive(Clone, prost::Message)]
struct Claim {
    #[prost(message, repeated, tag = "4")]
    resources: Vec<ClaimResource>,
}

#[derive(Clone, prost::Message)]
struct ClaimResource {
    #[prost(string, tag = "2")]
    driver_name: String,
}

pub(super) struct Kubelet {
    socket: PathBuf,
    /// Dropped after any failure, since a kubelet that restarts makes a new socket.
    connection: Option<(Grpc<Channel>, Runtime)>,
}

impl Kubelet {
    pub(super) fn new(socket: PathBuf) -> Self {
        Self { socket, connection: None }
    }

    pub(super) fn read(&mut self, known: &[KnownGpu], answer: &mut Answer) -> Result<(), String> {
        let reply = self.list().map_err(|error| {
            let socket = inert(&self.socket.display().to_string());
            let remedy = "It takes root, and in a pod the socket's whole directory";
            format!("the kubelet does not answer at {socket}: {}. {remedy}", root_cause(&*error))
        })?;
        for Pod { name, namespace, containers } in reply.pods {
            let job = JobKey::new(JobKind::Pod, format!("{}/{}", bounded(&namespace), bounded(&name)), "");
            let of_nvidia =
                containers.iter().flat_map(|it| &it.devices).filter(|it| it.resource_name.starts_with(RESOURCE_PREFIX));
            for id in of_nvidia.flat_map(|devices| &devices.ids) {
                match devices::find(id, known) {
                    Some(device) => answer.grants.push(Grant::new(job.clone(), device)),
                    // NVIDIA's network cards have resources under that prefix too, and are called by their addresses.
                    None if !["GPU-", "MIG-", "nvidia"].iter().any(|prefix| id.starts_with(prefix)) => {}
                    None => answer.strange_devices.push(format!("{} of the pod {}", quoted(id), quoted(&job.name))),
                }
            }
            let mut claimed = containers.iter().flat_map(|it| &it.claims).flat_map(|claim| &claim.resources);
            if claimed.any(|resource| resource.driver_name == DRA_DRIVER) {
                answer.troubles.push(format!(
                    "the pod {} has a GPU by DRA, and the kubelet does not say which",
                    quoted(&job.name)
                ));
                answer.unknown_gpus.extend(known.iter().map(|gpu| gpu.uuid.clone()));
            }
        }
        Ok(())
    }

    fn list(&mut self) -> Result<ListResponse, Box<dyn std::error::Error>> {
        let (mut client, runtime) = self.connection.take().map_or_else(|| self.connect(), Ok)?;
        let call = async {
            client.ready().await?;
            let reply =
                client.unary(tonic::Request::new(()), PathAndQuery::from_static(LIST), ProstCodec::default()).await?;
            Ok::<_, Box<dyn std::error::Error>>(reply.into_inner())
        };
        let reply = runtime.block_on(async { tokio::time::timeout(TIMEOUT, call).await })??;
        self.connection = Some((client, runtime));
        Ok(reply)
    }

    fn connect(&self) -> Result<(Grpc<Channel>, Runtime), Box<dyn std::error::Error>> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let endpoint = Endpoint::from_shared(format!("unix://{}", self.socket.display()))?;
        let channel = runtime.block_on(async { endpoint.connect_lazy() });
        Ok((Grpc::new(channel).max_decoding_message_size(MAX_REPLY_BYTES), runtime))
    }
}
