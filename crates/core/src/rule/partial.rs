//! What a rule makes of a key alone, or of a context that has only some of a call's values.

use serde_json::{Value as Json, json};

use super::compiled::Rule;
use crate::host::{Context, Found, Host, Step};
use crate::key::Filters;
use crate::member_path::MemberPath;
use crate::policy::{Policy, Shape};

impl<H: Host> Rule<H> {
    /// The policy, if the context has all that it takes.
    pub fn known_policy(&self, context: &impl Context<H>) -> Option<Policy> {
        self.policy(context).ok().map(|(_, (policy, _))| policy)
    }

    /// The same, unless the context lacks something that the choice of a case reads. A call could
    /// mean that as null, but a partial context may just have left it out.
    pub fn stated_policy(&self, context: &impl Context<H>) -> Option<Policy> {
        let (case, (policy, _)) = self.policy(context).ok()?;
        let mut read = self.policy.conditions().take(case + 1).flat_map(|when| &when.path.members);
        read.all(|path| context.member(&path.0) != Found::Nothing).then_some(policy)
    }

    /// Whether a key has the value at a path, in a form that an override on it would match.
    pub(super) fn key_shows(&self, path: &MemberPath) -> bool {
        let Filters { ip, hash, .. } = Filters::on(std::iter::once(self), path);
        let is_named = path.names().len() == path.0.len();
        is_named && !ip && !hash && self.key_paths().any(|own| own == path)
    }

    /// The shapes of all counters that a key can have. `None` if the context lacks what one of
    /// them depends on, such as a window.
    pub fn known_shapes(&self, context: &impl Context<H>) -> Option<Vec<Shape>> {
        let mut shapes = Vec::new();
        for spec in self.policy.values() {
            H::check_for_interrupts();
            if let Some(shape) = spec.shape(Some(context)).ok()?.counted()
                && !shapes.contains(&shape)
            {
                shapes.push(shape);
            }
        }
        Some(shapes)
    }

    /// The value of each placeholder in a key. `None` if the rule could not have made the key.
    pub fn split_key(&self, key: &str) -> Option<Vec<String>> {
        self.key.split(key)
    }

    /// A context with the values of a key, as text and as the key's filters left them.
    pub fn context_of_key(&self, key: &str) -> Json {
        let mut context = json!({});
        for (path, value) in self.key.paths().zip(self.split_key(key).unwrap_or_default()) {
            let member = path.0.iter().try_fold(&mut context, |object, step| match step {
                Step::Name(name) if !object.is_string() => Some(&mut object[name]),
                _ => None,
            });
            if let Some(member) = member {
                *member = value.into();
            }
        }
        context
    }

    /// The value of each placeholder that the context supplies, as a key would have it.
    pub fn key_values(&self, context: &impl Context<H>) -> Vec<Option<String>> {
        self.key.values(context)
    }
}
