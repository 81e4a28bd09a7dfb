package authtest

// Every RPC, HTTP route, Eggroll command and kind of Request must be listed here.
//
// Messages are in protobuf's text format, and are about what is ana's: the key
// a/k under $LEASE, the run a/run with $REF and $FENCE, the barrier a/gate and
// the job a-job. The node n1 is under $AGENT_LEASE.

// Who may make a call. Any other word names the user who may, and bob may not.
const (
	anyone  = "anyone"
	anyUser = "any user"
	// unserved answers "unimplemented" to all.
	unserved = "unserved"
)

type row struct {
	name, who, message string
	quirks             quirk
}

type quirk int

const (
	// blocks: the rightful caller gets no answer.
	blocks quirk = 1 << iota
	// final: the rightful caller would spoil the test, and does not try.
	final
	// memberOnly: a proxy leaves it unserved.
	memberOnly
)

const (
	store     = "muster.v1.StoreService/"
	scheduler = "muster.v1.SchedulerService/"
	files     = "muster.v1.FileService/"
	etcdAuth  = "etcdserverpb.Auth/"
	eggroll   = "DeepspeedRendezvousStore/"
	leaderKey = `leader{name:"a/vote" key:"a/vote/1" rev:1 lease:$LEASE}`
	jobSpec   = `team:"a" command:"true" resources{instance_count:1}`
	joinRun   = `id:"run" settings{min_nodes:1 max_nodes:1 join_timeout_ms:600000} offer{host:"h" address:"127.0.0.1" port:1 ranks:1}`
)

// rpcs are also tried at each HTTP route that leads to them. A name may come more than once.
var rpcs = []row{
	{"grpc.health.v1.Health/Check", anyone, ``, 0},
	{"grpc.health.v1.Health/List", unserved, ``, 0},
	{"grpc.health.v1.Health/Watch", anyone, ``, 0},
	{"grpc.reflection.v1.ServerReflection/ServerReflectionInfo", anyone, `list_services:""`, 0},
	{"grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", anyone, `list_services:""`, 0},

	{store + "Set", "ana", `prefix:"a" key:"x"`, 0},
	{store + "MultiSet", "ana", `entries{key:"a/x"}`, 0},
	{store + "Get", "ana", `key:"a/k"`, 0},
	{store + "Get", "ana", `key:"a/k" wait:true`, 0},
	{store + "MultiGet", "ana", `keys:"a/k"`, 0},
	{store + "Add", "ana", `key:"a/n" delta:1`, 0},
	{store + "Append", "ana", `key:"a/x"`, 0},
	{store + "CompareAndSet", "ana", `key:"a/k" absent:true`, 0},
	{store + "Wait", "ana", `keys:"a/k"`, 0},
	{store + "NumKeys", "ana", `prefix:"a"`, 0},
	{store + "NumKeys", "root", ``, 0},
	{store + "Delete", "ana", `key:"a/doomed/k"`, 0},
	{store + "DeletePrefix", "ana", `prefix:"a/doomed"`, 0},
	{store + "List", "ana", `prefix:"a"`, 0},
	{store + "Txn", "ana", `txn{success{range{key:"a/k"}}}`, 0},
	{store + "Grant", anyUser, `ttl_ms:600000`, 0},
	{store + "Renew", "ana", `id:$LEASE`, 0},
	{store + "Revoke", "ana", `id:$SPARE`, 0},
	{store + "Barrier", "ana", `prefix:"a" arrival{name:"alone" size:1 ranks:0}`, 0},
	{store + "Gather", "ana", `prefix:"a" arrival{name:"alone" size:1 ranks:0}`, 0},
	{store + "GetBarrier", "ana", `prefix:"a" name:"gate"`, 0},
	{store + "DeleteBarrier", "ana", `prefix:"a" name:"alone"`, 0},
	{store + "Status", anyUser, ``, 0},
	{store + "Status", "root", `hash:true`, 0},
	{store + "ListMembers", anyUser, ``, 0},
	{store + "ChangeMembers", "root", `kind:KIND_REMOVE id:1`, 0},
	{store + "Login", anyone, `user:"bob" password:"the secret of bob"`, 0},
	{store + "SetPassword", "root", `user:"spare" password:"another"`, 0},
	{store + "Do", "ana", `txn{success{range{key:"a/k"}}}`, 0}, // and all of requests
	{"muster.v1.StreamService/Calls", "ana", `calls{request{credential:"$TOKEN" txn{success{range{key:"a/k"}}}}}`, 0},
	{"muster.v1.StreamService/Calls", anyUser, `calls{kind:KIND_OPEN_SESSION credential:"$TOKEN"}`, 0},
	{"muster.v1.StreamService/Watch", "ana", `key:"a/k"`, 0},
	{"muster.v1.StreamService/Watch", "ana", `prefix:"a" end:"\0" start_revision:1`, 0},

	{scheduler + "SubmitJob", "ana", jobSpec, 0},
	{scheduler + "GetJob", "ana", `id:"a-job"`, 0},
	{scheduler + "ListJobs", anyUser, ``, 0},
	{scheduler + "ExplainJob", "ana", `id:"a-job"`, 0},
	{scheduler + "StopJob", "ana", `id:"a-job"`, 0},
	{scheduler + "ListNodes", anyUser, ``, 0},
	{scheduler + "DrainNode", "operator", `name:"n1"`, 0},
	{scheduler + "ResumeNode", "operator", `name:"n1"`, 0},
	{scheduler + "RemoveNode", "operator", `name:"n1"`, 0},
	{scheduler + "ListTeams", anyUser, ``, 0},
	{scheduler + "SetTeamCap", "operator", `team:"b" gpus:9`, 0},
	{files + "PutCode", anyUser, `code{sha256:"0000000000000000000000000000000000000000000000000000000000000000" bytes:1}`, 0},
	{files + "GetCode", "ana", `job:"a-job"`, 0},
	{files + "QueryFiles", "ana", `job:"a-job" node:"n1" list{}`, blocks},
	{files + "ServeFiles", "agent", `node:"n1"`, blocks},

	{"etcdserverpb.KV/Range", "ana", `key:"a/k"`, 0},
	{"etcdserverpb.KV/Range", "ana", `key:"a/k" serializable:true`, 0},
	{"etcdserverpb.KV/Range", "root", `key:"b/" range_end:"\0"`, 0},
	{"etcdserverpb.KV/RangeStream", "ana", `key:"a/" range_end:"a0"`, 0},
	{"etcdserverpb.KV/Put", "ana", `key:"a/x"`, 0},
	{"etcdserverpb.KV/DeleteRange", "ana", `key:"a/doomed/k"`, 0},
	{"etcdserverpb.KV/Txn", "ana", `compare{key:"a/k"}`, 0},
	{"etcdserverpb.KV/Compact", "root", `revision:1`, 0},
	{"etcdserverpb.Watch/Watch", "ana", `create_request{key:"a/k"}`, 0},
	{"etcdserverpb.Lease/LeaseGrant", anyUser, `TTL:600`, 0},
	{"etcdserverpb.Lease/LeaseRevoke", "ana", `ID:$SPARE`, 0},
	{"etcdserverpb.Lease/LeaseKeepAlive", "ana", `ID:$LEASE`, 0},
	{"etcdserverpb.Lease/LeaseTimeToLive", anyUser, `ID:$LEASE`, 0},
	{"etcdserverpb.Lease/LeaseTimeToLive", "ana", `ID:$LEASE keys:true`, 0},
	{"etcdserverpb.Lease/LeaseLeases", anyUser, ``, 0},
	{"etcdserverpb.Cluster/MemberList", anyUser, ``, 0},
	{"etcdserverpb.Cluster/MemberAdd", "root", `peerURLs:"http://127.0.0.1:1" isLearner:true`, memberOnly | final},
	{"etcdserverpb.Cluster/MemberRemove", "root", `ID:1`, memberOnly},
	{"etcdserverpb.Cluster/MemberUpdate", "root", `ID:1 peerURLs:"http://127.0.0.1:1"`, memberOnly},
	{"etcdserverpb.Cluster/MemberPromote", "root", `ID:1`, memberOnly},
	{"etcdserverpb.Maintenance/MoveLeader", "root", `targetID:1`, memberOnly},
	{"etcdserverpb.Maintenance/Alarm", anyUser, ``, 0},
	{"etcdserverpb.Maintenance/Alarm", "root", `action:ACTIVATE alarm:CORRUPT memberID:1`, final},
	{"etcdserverpb.Maintenance/Status", anyUser, ``, 0},
	{"etcdserverpb.Maintenance/Defragment", "root", ``, 0},
	{"etcdserverpb.Maintenance/Hash", "root", ``, 0},
	{"etcdserverpb.Maintenance/HashKV", "root", ``, 0},
	{"etcdserverpb.Maintenance/Snapshot", "root", ``, 0},
	{"etcdserverpb.Maintenance/Downgrade", unserved, ``, 0},
	{etcdAuth + "Authenticate", anyone, `name:"bob" password:"the secret of bob"`, 0},
	{etcdAuth + "AuthStatus", anyone, ``, 0},
	{etcdAuth + "AuthEnable", "root", ``, 0},
	{etcdAuth + "AuthDisable", "root", ``, final},
	{etcdAuth + "UserAdd", "root", `name:"spare" password:"another"`, 0},
	{etcdAuth + "UserAdd", "root", `name:"spare" options{no_password:true}`, 0},
	{etcdAuth + "UserGet", "ana", `name:"ana"`, 0},
	{etcdAuth + "UserList", "root", ``, 0},
	{etcdAuth + "UserChangePassword", "root", `name:"spare" password:"another"`, 0},
	{etcdAuth + "UserGrantRole", "root", `user:"bob" role:"root"`, final},
	{etcdAuth + "UserRevokeRole", "root", `name:"spare" role:"spare"`, 0},
	{etcdAuth + "UserDelete", "root", `name:"spare"`, 0},
	{etcdAuth + "RoleAdd", "root", `name:"new"`, 0},
	{etcdAuth + "RoleGet", "ana", `role:"ana"`, 0},
	{etcdAuth + "RoleList", "root", ``, 0},
	{etcdAuth + "RoleGrantPermission", "root", `name:"spare" perm{key:"a/k"}`, 0},
	{etcdAuth + "RoleRevokePermission", "root", `role:"spare" key:"a/k"`, 0},
	{etcdAuth + "RoleDelete", "root", `role:"spare"`, 0},
	{"v3lockpb.Lock/Lock", "ana", `name:"a/lock" lease:$LEASE`, 0},
	{"v3lockpb.Lock/Unlock", "ana", `key:"a/doomed/k"`, 0},
	{"v3electionpb.Election/Campaign", "ana", `name:"a/vote" lease:$LEASE`, 0},
	{"v3electionpb.Election/Proclaim", "ana", leaderKey, 0},
	{"v3electionpb.Election/Leader", "ana", `name:"a/vote"`, 0},
	{"v3electionpb.Election/Observe", "ana", `name:"a/vote"`, 0},
	{"v3electionpb.Election/Resign", "ana", leaderKey, 0},

	{eggroll + "Set", "ana", `prefix:"a" key:"x"`, 0},
	{eggroll + "Get", "ana", `prefix:"a" key:"k" timeout{seconds:30}`, 0},
	{eggroll + "Add", "ana", `prefix:"a" key:"count" amount:1`, 0},
	{eggroll + "CompareAndSet", "ana", `prefix:"a" key:"x" expect:"1" update:"2"`, 0},
	{eggroll + "Wait", "ana", `prefix:"a" key:"k" timeout{seconds:30}`, 0},
	{eggroll + "NumKeys", "ana", `prefix:"a"`, 0},
	{eggroll + "DeleteKey", "ana", `prefix:"a" key:"doomed/k"`, 0},
	{"DsDownloadService/download_by_split", "ana", `session_id:"a-job" ranks:99`, 0},
	{"ExtendTransferServer/getLog", "ana", `sessionId:"a-job" rank:"99"`, 0},
	{"CommandService/call", anyone, ``, 0}, // see eggrollCommands
}

// eggrollCommands have the type of their message before it.
var eggrollCommands = []row{
	{"job/rendezvous/set", "ana", `StoreSetRequest prefix:"a" key:"x"`, 0},
	{"job/rendezvous/get", "ana", `StoreGetRequest prefix:"a" key:"k" timeout{seconds:30}`, 0},
	{"job/rendezvous/add", "ana", `StoreAddRequest prefix:"a" key:"count" amount:1`, 0},
	{"job/rendezvous/destroy", "ana", `StoreDestroyRequest prefix:"a"`, final},
	{"job/submitJob", "ana", `SubmitJobRequest job_type:"deepspeed" world_size:99 options{key:"muster.team" value:"a"} ` +
		`options{key:"eggroll.container.deepspeed.script.path" value:"/train.py"}`, 0},
	{"job/queryJob", "ana", `JobId session_id:"a-job"`, 0},
	{"job/queryJobStatus", "ana", `JobId session_id:"a-job"`, 0},
	{"job/stopJob", "ana", `JobId session_id:"a-job"`, blocks},
	{"job/killJob", "ana", `JobId session_id:"a-job"`, blocks},
	{"job/downloadJob", "ana", `DsDownloadRequest session_id:"a-job" ranks:99`, 0},
	{"job/prepareJobDownload", "ana", `DsDownloadRequest session_id:"a-job" ranks:99`, 0},
	{"session/stopSession", "ana", `SessionMeta id:"a-job"`, blocks},
	{"session/killSession", "ana", `SessionMeta id:"a-job"`, blocks},
	{"resource/queryClusterResourceInfo", anyUser, `CheckResourceEnoughRequest resource_type:"VGPU_CORE" check_type:"nodeCheck"`, 0},
}

// pages are the HTTP routes that lead to no RPC. Their messages are queries.
var pages = []row{
	{"GET /health", anyone, ``, 0},
	{"GET /livez", anyone, ``, 0},
	{"GET /readyz", anyone, ``, 0},
	{"GET /version", anyone, ``, 0},
	{"GET /metrics", anyone, ``, 0},
	{"GET /ui/", anyone, ``, memberOnly},
	{"GET /ui/api/cluster", anyUser, ``, memberOnly},
	{"GET /ui/api/runs", anyUser, `?prefix=a`, memberOnly},
	{"GET /ui/api/run", "ana", `?prefix=a&id=run`, memberOnly},
	{"GET /ui/api/trials", anyUser, `?prefix=a`, memberOnly},
	{"GET /ui/api/trial", "ana", `?name=a/ppo/1`, memberOnly},
	{"GET /ui/api/gpus", anyUser, ``, memberOnly},
	{"GET /ui/api/job", "ana", `?id=a-job`, memberOnly},
	{"GET /ui/api/keys", anyUser, `?prefix=a/`, memberOnly},
	{"GET /ui/api/key", "ana", `?key=a/k`, memberOnly},
}

// requests must between them use every choice of every oneof in choices.
var requests = []row{
	{"", anyUser, `txn{}`, 0},
	{"", "ana", `txn{compares{key:"a/k" version:1}}`, 0},
	{"", "root", `txn{compares{key:"b/" end:"c/" version:1}}`, 0},
	{"", "root", `txn{success{put{key:"b/x"}} failure{txn{failure{txn{success{put{key:"a/x"}}}}}}}`, 0},
	{"", "root", `txn{success{txn{compares{key:"a/k" present:true} success{put{key:"b/x"}}}}}`, 0},
	{"", "ana", `txn{success{range{key:"a/k" revision:2}}}`, 0},
	{"", "ana", `txn{success{range{key:"a/" end:"a0" count_only:true}}}`, 0},
	{"", "root", `prefix:"b" txn{success{put{key:"x" lease:$LEASE}}}`, 0},
	{"", "ana", `txn{success{put{key:"a/x" return_previous:true}}}`, 0},
	{"", "ana", `txn{success{delete{key:"a/doomed/k" queues:true}}}`, 0},
	{"", "ana", `txn{success{add{key:"a/n"}}}`, 0},
	{"", "ana", `txn{success{append{key:"a/x"}}}`, 0},
	{"", "ana", `txn{success{push{key:"a/q"}}}`, 0},
	{"", "ana", `txn{success{pop{key:"a/q"}}}`, 0},
	{"", "ana", `txn{success{queue_length{key:"a/q"}}}`, 0},
	{"", "ana", `txn{success{lost{key:"a/" end:"a0"}}}`, 0},
	{"", "ana", `txn{success{put{key:".muster/receipts/$HEX_LEASE" lease:$LEASE}}}`, 0},
	{"", "ana", `txn{success{range{key:".muster/receipts/$HEX_LEASE"}}}`, 0},
	{"", "root", `txn{success{range{key:".muster/receipts/" end:".muster/receipts0"}}}`, 0},
	{"", "ana", `fence{$FENCE} txn{}`, 0},
	{"", "root", `fence{$FENCE} txn{success{put{key:"b/x"}}}`, 0},
	{"", "ana", `wait{keys:"a/k"}`, 0},
	{"", "ana", `prefix:"a" list_waits{}`, 0},
	{"", "root", `compact{revision:1}`, 0},
	{"", anyUser, `lease_grant{ttl_ms:600000}`, 0},
	{"", "ana", `lease_renew{id:$LEASE}`, 0},
	{"", "ana", `lease_revoke{id:$SPARE}`, 0},
	{"", "ana", `lease_get{id:$LEASE keys:true}`, 0},
	{"", anyUser, `list_leases{}`, 0},
	{"", "ana", `prefix:"a" rendezvous_command{join{` + joinRun + `}}`, 0},
	{"", "root", `prefix:"b" rendezvous_command{join{` + joinRun + ` lease:$SPARE}}`, final},
	{"", "ana", `prefix:"a" rendezvous_command{report{ref{$REF} round:1 succeeded:true}}`, final},
	{"", "ana", `prefix:"a" rendezvous_command{arrive{name:"gate" size:1 ranks:0}}`, 0},
	{"", "root", `prefix:"b" rendezvous_command{arrive{name:"gate" size:1 ranks:0 round{$FENCE}}}`, 0},
	{"", "root", `prefix:"b" rendezvous_command{arrive{name:"leased" size:1 ranks:0 lease:$LEASE}}`, 0},
	{"", "ana", `prefix:"a" rendezvous_command{delete_barrier{name:"gate"}}`, final},
	{"", "ana", `prefix:"a" rendezvous_query{await_view{ref{$REF}}}`, 0},
	{"", "ana", `prefix:"a" rendezvous_query{list_runs{}}`, 0},
	{"", "root", `rendezvous_query{list_runs{}}`, 0},
	{"", "ana", `prefix:"a" rendezvous_query{get_run{id:"run"}}`, 0},
	{"", "ana", `prefix:"a" rendezvous_query{await_barrier{name:"gate" values:true}}`, 0},
	{"", "ana", `prefix:"a" rendezvous_query{get_barrier{name:"gate"}}`, 0},
	{"", anyUser, `get_status{}`, 0},
	{"", "root", `import{begin{revision:1000}}`, 0},
	{"", "root", `auth_command{action:ACTION_GRANT_ROLE user:"bob" role:"ana"}`, final},
	{"", anyone, `auth_query{}`, 0},
	{"", anyUser, `auth_query{self:true}`, 0},
	{"", "ana", `auth_query{user:"ana"}`, 0},
	{"", "ana", `auth_query{role:"ana"}`, 0},
	{"", "root", `auth_query{list_users:true}`, 0},
	{"", "root", `auth_query{list_roles:true}`, 0},
	{"", "ana", `auth_query{check{kind:KIND_JOBS team:"a"}}`, 0},
	{"", anyone, `login{user:"bob" password:"the secret of bob"}`, 0},
	{"", anyUser, `list_members{}`, 0},
	{"", "root", `change_members{kind:KIND_PROMOTE id:1}`, 0},
	{"", "root", `set_alarm{alarm{kind:KIND_CORRUPT member_id:1} clear:true}`, 0},
	{"", "root", `read_backup{}`, 0},
	{"", "ana", `job_command{submit{` + jobSpec + `}}`, 0},
	{"", "root", `job_command{submit{command:"true" resources{instance_count:1}}}`, 0},
	{"", "ana", `job_command{stop{id:"a-job" kill:true}}`, 0},
	{"", "operator", `job_command{drain_node{name:"n1"}}`, 0},
	{"", "operator", `job_command{resume_node{name:"n1"}}`, 0},
	{"", "operator", `job_command{remove_node{name:"n1"}}`, 0},
	{"", "operator", `job_command{set_team_cap{team:"b" gpus:9}}`, 0},
	{"", "agent", `job_command{register_node{spec{name:"n1" address:"127.0.0.1" agent_id:"1" cpus:1} lease:$AGENT_LEASE}}`, 0},
	{"", "agent", `job_command{report_task{node:"n1" lease:$AGENT_LEASE job:99 attempt:1 status{state:TASK_STATE_RUNNING}}}`, 0},
	{"", "ana", `job_query{get_job{id:"a-job"}}`, 0},
	{"", anyUser, `job_query{list_jobs{}}`, 0},
	{"", "ana", `job_query{explain_job{id:"a-job"}}`, 0},
	{"", anyUser, `job_query{list_nodes{}}`, 0},
	{"", anyUser, `job_query{list_teams{}}`, 0},
	{"", "agent", `job_query{await_assignments{node:"n1" lease:$AGENT_LEASE}}`, 0},
	{"", "agent", `job_query{get_assignment{node:"n1" lease:$AGENT_LEASE job:1}}`, 0},
	{"", "agent", `prefix:"muster/jobs/a-job" txn{success{put{key:"x"}}}`, 0},
}

// choices are the messages whose oneofs say what a Request does.
var choices = []string{"Request", "Op", "RendezvousCommand", "RendezvousQuery", "AuthQuery", "JobCommand", "JobQuery"}
