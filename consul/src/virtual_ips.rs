//! Consul's table of virtual IPs, from 1.16 on.

use moorline_model::text::json::or_default;
use serde::Deserialize;
use serde_json::json;

use crate::{client::Client, connect::CompiledChain, error::Error, message::request::Request};

/// One service's row.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct VirtualIps {
    /// Allocated by Consul. A service has a row, and so such an address, once it has a proxy or a config entry.
    #[serde(rename = "AutoVirtualIPs", deserialize_with = "or_default")]
    pub allocated: Vec<String>,
    #[serde(rename = "ManualVirtualIPs", deserialize_with = "or_default")]
    pub manual: Vec<String>,
}

impl Client {
    /// The table can be read only through a discovery chain.
    pub async fn virtual_ips(&self, service: &str) -> Result<VirtualIps, Error> {
        #[derive(Deserialize)]
        struct Answer {
            #[serde(rename = "Chain")]
            chain: VirtualIps,
        }
        Ok(self.send(&CompiledChain::request(service, "")).await?.json::<Answer>()?.chain)
    }

    /// Replaces the service's manual addresses, and takes them from any other service. Says whether it has a row.
    pub async fn assign_virtual_ips(&self, service: &str, manual: &[String]) -> Result<bool, Error> {
        #[derive(Deserialize)]
        struct Answer {
            #[serde(rename = "Found")]
            has_row: bool,
        }
        let request = Request::put("internal/service-virtual-ip", &json!({"Service": service, "ManualVIPs": manual}));
        Ok(self.send(&request).await?.json::<Answer>()?.has_row)
    }
}
