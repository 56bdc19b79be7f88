import json

from support.commands import output_of, python


def test_metrics_through_opentelemetry_carry_no_callers_text(workspace):
    workspace.halt("agent://crawler")
    source = """
        import json
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from support.ledgers import Gate, refuse
        from treeship_a2a.gate import budget

        budget.PER_ACTOR = 3 * budget.RECEIPT
        gate = Gate()  # before the provider, as a middleware's may be
        reader = InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider(metric_readers=[reader]))
        refuse("agent://crawler", 5, gate)
        del gate
        gate = Gate()
        scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
        print(json.dumps({
            " ".join([metric.name, *point.attributes.values()]): point.value
            for scope in scopes for metric in scope.metrics for point in metric.data.data_points
        }))
    """
    output = output_of(python(source))
    values = json.loads(output)
    assert values["treeship_a2a.refusals check"] == 5
    assert values["treeship_a2a.refusals admission"] == 0
    assert values["treeship_a2a.receipts.unrecorded"] == 2
    assert values["treeship_a2a.halts.standing ledger"] == values["treeship_a2a.ready"] == 1
    assert values["treeship_a2a.view.age"] >= 0
    assert "crawler" not in output
