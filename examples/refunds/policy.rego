package agent_reach

default allow := false

allow if input.capability.name != "refund"

allow if {
	is_number(input.arguments.amount)
	input.arguments.amount <= 500
}

allow if "manager" in input.subject.roles

reason := "a refund over 500 is for a manager"
