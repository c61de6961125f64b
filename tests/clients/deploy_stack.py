"""Creates a CloudFormation stack from a template file, and waits for it."""

import sys
from pathlib import Path

import boto3

name, template = sys.argv[1:]
stacks = boto3.client("cloudformation")
stacks.create_stack(StackName=name, TemplateBody=Path(template).read_text())
try:
    stacks.get_waiter("stack_create_complete").wait(StackName=name, WaiterConfig={"Delay": 1})
finally:
    for event in stacks.describe_stack_events(StackName=name)["StackEvents"]:
        print(
            event["LogicalResourceId"], event["ResourceStatus"], event.get("ResourceStatusReason")
        )
