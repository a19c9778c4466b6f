//! Finding the counters of a reservation's charges, whatever has become of their rules.

use rate_limit_core::quota::{Account, PastPeriod, Quota};
use rate_limit_core::reservation::Reservation;
use rate_limit_core::rule::{Counts, Storage};
use rate_limit_core::terms::BillingPeriod;
use rate_limit_core::{Amount, Claim, Handle, HeldBy, Identity, Policy, Result, Shape};
use serde_json::json;

use crate::engine::clock::Clock;
use crate::engine::counters::PinnedCounters;
use crate::engine::limiter::Limiter;
use crate::engine::member::{ANY_KEY, Member};
use crate::ledger::{Placement, Target};
use crate::pg::JsonbBuf;
use crate::store::{Schema, Series, SetName, generations};

/// One charge of a reservation, with its counters.
pub(super) struct PinnedCharge<'a> {
    /// Unless the rule has been removed.
    member: Option<&'a Member>,
    pub usage: Option<Handle>,
    pub account: Account,
    pub period: PastPeriod,
    /// These two are as of today.
    pub claim: Claim,
    pub name: String,
    /// The rule has been cleared since. `usage` is then its new counter, which has none of the
    /// charge.
    pub is_cleared: bool,
}

impl PinnedCharge<'_> {
    pub fn quota(&self) -> Quota<'_> {
        Quota { policy: &self.claim.policy, usage: self.usage, account: &self.account }
    }

    /// Only a rule that is still there, and a period that is still running, have later calls to tell.
    /// That may be a later period than the charge's, if its usage is to be carried over.
    pub fn announce(
        &self,
        clock: Clock,
        announce: impl Fn(&Member, BillingPeriod) -> Result<()>,
    ) -> Result<()> {
        let periods = [self.period.period, self.account.period(&self.claim.policy)];
        for period in periods.into_iter().filter(|period| period.end > clock.now()) {
            self.member.map_or(Ok(()), |member| announce(member, period))?;
        }
        Ok(())
    }

    pub fn has_slots(&self) -> bool {
        let Claim { policy, cost, .. } = self.claim;
        policy.shape.held_by() == Some(HeldBy::Reservation) && cost > Amount::ZERO
    }
}

/// Pins each charge's counters. An edit since may have moved them to another storage, or changed
/// the limit.
pub(super) fn pin<'a>(
    pinned: &mut PinnedCounters,
    limiter: &'a Limiter,
    reservation: &Reservation,
    clock: Clock,
) -> Result<Vec<PinnedCharge<'a>>> {
    let (database, mut charges) = (pinned.database.clone(), Vec::new());
    for (index, charge) in reservation.charges.iter().enumerate() {
        let (mut identity, shape) = (charge.identity(), charge.policy.shape);
        let member = limiter.members.iter().find(|member| member.identity.is_rule_of(&identity));
        let cleared = member.filter(|member| member.identity.has_cleared(&identity));
        if let Some(member) = cleared {
            identity.rule = member.identity.counter(&charge.key, shape).rule;
        }
        let today = member.filter(|member| member.owns(&identity));
        let placement = today.map_or(Placement::wherever_found(charge.storage), |today| {
            today.target(&charge.key, shape).placement
        });
        let mut add = |target: Target<'_>| pinned.add(target, Counts::Commits);
        let usage = shape.counted().map(|_| add(Target { identity, placement })).transpose()?;
        let is_booked = reservation.booking(index).is_some();
        let mut period = PastPeriod { period: reservation.period(index), former: None };
        let may_start = shape.is_quota() && today.is_some();
        let mut account = Account { is_required: is_booked, may_start, ..Account::default() };
        // The account is the rule's, even if its period is no longer that of the charge.
        if let Some(member) = member
            && shape.is_quota()
            && (is_booked || member.may_have_accounts(&database, clock)?)
        {
            member.describe_account(&mut account);
            account.handle = Some(add(member.account_target(&charge.key))?);
            if !is_booked {
                period = member.past_period(&charge.key, period.period, clock.now())?;
                // This may carry the key's usage over, into a period that the history is to keep.
                let no_context = JsonbBuf::from_value(&json!({}))?;
                let calendar =
                    member.rule.calendar_of(shape, &no_context.get(), Some(period.period));
                account.periods = calendar.map(|it| member.rule.periods_at(it, clock.now()));
            }
        } else if member.is_none() && shape.is_quota() {
            pin_removed_account(pinned, identity, &mut account, clock)?;
        }
        let limit = today.map_or(Ok(None), |today| limiter.fixed_limit(today, shape))?;
        let policy = Policy { limit: limit.or(charge.policy.limit), ..charge.policy };
        let claim = Claim { shadow: charge.shadow, ..Claim::new(policy, charge.cost) };
        let name = member.map_or(&charge.rule, |member| &member.rule.name).clone();
        charges.push(PinnedCharge {
            member,
            usage,
            account,
            period,
            claim,
            name,
            is_cleared: cleared.is_some(),
        });
    }
    Ok(charges)
}

/// The account that goes with a counter of a rule which has been removed, and may be put back.
fn pin_removed_account(
    pinned: &mut PinnedCounters,
    usage: Identity<'_>,
    account: &mut Account,
    clock: Clock,
) -> Result<()> {
    let series = Series::parse(usage.rule);
    if let Some(rule_set) = Limiter::name_of(SetName::of(&usage))? {
        account.clearings = generations::of(&Schema::current()?, &rule_set)?.clearings(series.rule);
    }
    let rule = &series.of_accounts().to_string();
    let target = |key| Target {
        identity: Identity {
            rule,
            key,
            shape: Shape::Account,
            first_storage: Storage::Logged,
            ..usage
        },
        placement: Placement::wherever_found(Storage::Logged),
    };
    // A counter that has been cleared must not be carried over.
    let is_current =
        account.clearings.as_ref().and_then(|it| it.last().copied()) == series.cleared_at;
    if account.is_required
        || (is_current && target(ANY_KEY).copy(&pinned.database)?.expires_at() > clock.now())
    {
        account.handle = Some(pinned.add(target(usage.key), Counts::Commits)?);
    }
    Ok(())
}
