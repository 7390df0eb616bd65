"""What instances cost in a region today, and how many of them the account may run."""

import json
import re
from dataclasses import dataclass

from jobsdk.aws.clients import Aws

# The Pricing API is served from a few regions only, and answers there for all.
_PRICING_REGION = "us-east-1"


@dataclass(frozen=True)
class Quota:
    name: str
    value: float
    code: str
    region: str

    def shortfall(self, needed: int) -> str | None:
        if self.value >= needed:
            return None
        return (
            f"The quota '{self.name}' is {self.value:.0f}, and the job needs {needed}. Run: "
            "aws service-quotas request-service-quota-increase --service-code sagemaker "
            f"--quota-code {self.code} --desired-value {needed} --region {self.region}"
        )


def quota_name(instance_type: str, *, spot: bool) -> str:
    return f"{instance_type} for {'spot ' * spot}training job usage"


def read_quotas(aws: Aws) -> dict[str, Quota]:
    """By name."""
    listed = aws.pages(
        "service-quotas", "list_service_quotas", "Quotas", ServiceCode="sagemaker", MaxResults=100
    )
    return {
        quota["QuotaName"]: Quota(
            quota["QuotaName"], quota["Value"], quota["QuotaCode"], aws.region
        )
        for quota in listed
    }


def read_prices(region: str) -> dict[str, float]:
    """Dollars an hour for training on demand, by instance type."""
    wanted = {"regionCode": region, "component": "Training"}
    filters = [{"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in wanted.items()]
    products = Aws(_PRICING_REGION).pages(
        "pricing", "get_products", "PriceList", ServiceCode="AmazonSageMaker", Filters=filters
    )
    prices = {}
    for product in map(json.loads, products):
        usage = product["product"]["attributes"].get("usagetype", "")
        if found := re.fullmatch(r"(?:\w+-)?Train:(ml\..+)", usage):
            for term in product["terms"].get("OnDemand", {}).values():
                for dimension in term["priceDimensions"].values():
                    if price := float(dimension["pricePerUnit"].get("USD", 0)):
                        prices[found[1]] = price
    return prices
