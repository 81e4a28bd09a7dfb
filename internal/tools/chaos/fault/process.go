package fault

var processFaults = []Fault{
	{Name: "kill-leader", About: "kill the leader", inject: always(func(s *scene) { s.hitLeader().Kill() })},
	{Name: "kill-follower", About: "kill a follower", inject: always(func(s *scene) { s.hitFollower().Kill() })},
	{Name: "kill-majority", About: "kill the leader and the rest of a quorum", Outage: true, inject: always(func(s *scene) {
		for _, m := range s.hit(append(s.minority(), s.followers[len(s.followers)-1])...) {
			m.Kill()
		}
	})},
	{Name: "kill-all", About: "kill every member at once", Outage: true, inject: always(func(s *scene) {
		s.hit(s.Members...)
		s.KillAll()
	})},
	{Name: "stop-leader", About: "stop the leader with SIGTERM", inject: func(s *scene) error { return s.hitLeader().Terminate(s.ctx) }},
	{Name: "pause-leader", About: "freeze the leader", inject: always(func(s *scene) { s.hitLeader().Pause() })},
	{Name: "pause-follower", About: "freeze a follower", inject: always(func(s *scene) { s.hitFollower().Pause() })},
	// What the leader logs meanwhile is committed when the others wake, perhaps after its callers were given up.
	{Name: "pause-followers", About: "freeze every member but the leader", Outage: true, inject: always(func(s *scene) {
		for _, m := range s.hit(s.followers...) {
			m.Pause()
		}
	})},
	{Name: "pause-all", About: "freeze every member", Outage: true, inject: always(func(s *scene) {
		for _, m := range s.hit(s.Members...) {
			m.Pause()
		}
	})},
}
