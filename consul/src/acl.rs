//! The tokens that pods' logins leave, and the removal of ACL objects.

use std::collections::BTreeMap;

use http::Method;
use moorline_model::consul::catalog::meta;
use serde::Deserialize;

use crate::{
    client::Client,
    error::Error,
    message::{reply::list, request::Request},
    settings::POD,
};

#[derive(Debug, PartialEq)]
pub struct LoginToken {
    pub accessor: String,
    pub cluster: String,
    pub namespace: String,
    pub pod: String,
    pub uid: String,
}

#[derive(Deserialize)]
struct Listed {
    #[serde(rename = "AccessorID")]
    accessor: String,
    #[serde(rename = "Description", default)]
    description: String,
}

impl Listed {
    /// Consul keeps a login's meta only in the token's description. Gives `None` for a token that no pod of ours has made.
    fn into_login(self) -> Option<LoginToken> {
        let json = self.description.strip_prefix("token created via login: ")?;
        let mut login_meta: BTreeMap<String, String> = serde_json::from_str(json).ok()?;
        let cluster = login_meta.remove(meta::CLUSTER)?;
        let uid = login_meta.remove(meta::POD_UID)?;
        let (namespace, pod) = login_meta.get(POD)?.split_once('/')?;
        Some(LoginToken { accessor: self.accessor, cluster, namespace: namespace.into(), pod: pod.into(), uid })
    }
}

impl Client {
    pub async fn login_tokens(&self, method: &str) -> Result<Vec<LoginToken>, Error> {
        let listed: Vec<Listed> = list(&self.send(&Request::get("acl/tokens").query("authmethod", method)).await?)?;
        Ok(listed.into_iter().filter_map(Listed::into_login).collect())
    }

    pub async fn delete_token(&self, accessor: &str) -> Result<(), Error> {
        self.delete("acl/token", accessor).await
    }

    /// Deletes the ACL object `id` under `path`. One that is gone already, for which Consul answers 404 from 1.15 on,
    /// counts as deleted.
    pub async fn delete(&self, path: &'static str, id: &str) -> Result<(), Error> {
        match self.send(&Request::new(Method::DELETE, path).segment(id)).await {
            Err(error) if error.is_not_found() => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}
