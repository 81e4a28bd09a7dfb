package authtest

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/api/annotations"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/testkit/membertest"
	eggrollpb "github.com/muster/muster/proto/eggroll"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

// This file finds the ways in, and fails on any that the table does not list.

// entryPoint is one way to make a row's call. attempt returns the first answer, or the error, as text.
type entryPoint struct {
	row
	label   string
	attempt func(ctx context.Context, token string) string
}

func (w *world) parse(kind protoreflect.FullName, text, token string) proto.Message {
	messageType, err := protoregistry.GlobalTypes.FindMessageByName(kind)
	w.must(err)
	message := messageType.New().Interface()
	text = strings.ReplaceAll(w.names.Replace(text), "$TOKEN", token)
	require.NoError(w.t, prototext.Unmarshal([]byte(text), message), "%s %s", kind, text)
	return message
}

func withToken(ctx context.Context, token string) context.Context {
	if token == "" {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, auth.Header, token)
}

func (w *world) methods(conn *grpc.ClientConn) (methods []protoreflect.MethodDescriptor) {
	stream, err := reflectionpb.NewServerReflectionClient(conn).ServerReflectionInfo(w.ctx)
	w.must(err)
	w.must(stream.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}))
	list, err := stream.Recv()
	w.must(err)
	w.must(stream.CloseSend())
	for _, service := range list.GetListServicesResponse().GetService() {
		found, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(service.GetName()))
		w.must(err)
		for i, all := 0, found.(protoreflect.ServiceDescriptor).Methods(); i < all.Len(); i++ {
			methods = append(methods, all.Get(i))
		}
	}
	return methods
}

func nameOf(method protoreflect.MethodDescriptor) string {
	return fmt.Sprintf("%s/%s", method.Parent().FullName(), method.Name())
}

// is allows a row to leave out a long package name.
func (r row) is(method protoreflect.MethodDescriptor) bool {
	return strings.HasSuffix("."+nameOf(method), "."+r.name)
}

// entryPointsAt returns the RPCs, routes and Eggroll commands of a member or a proxy.
func (w *world) entryPointsAt(address string) (entryPoints []entryPoint) {
	conn := membertest.Dial(w.t, address)
	methods, routes := w.methods(conn), w.routesInSource()
	for _, method := range methods {
		assert.True(w.t, slices.ContainsFunc(rpcs, func(r row) bool { return r.is(method) }), "the table does not list the RPC %s", nameOf(method))
	}
	tried := map[string]bool{"/v3/": true, "/v3beta/": true}
	for _, r := range rpcs {
		i := slices.IndexFunc(methods, r.is)
		if i < 0 {
			require.True(w.t, strings.HasPrefix(r.name, "muster.") && address != w.Endpoints()[0], "%s is not served", r.name)
			continue
		}
		entryPoints = append(entryPoints, w.rpcEntryPoint(conn, methods[i], r))
		for _, path := range pathsOf(methods[i], routes) {
			tried[path] = true
			entryPoints = append(entryPoints, w.httpEntryPoint(address, "POST "+path, methods[i], r))
			if r.who != anyone && r.who != anyUser {
				r.quirks |= final // once is enough
				entryPoints = append(entryPoints, w.httpEntryPoint(address, "POST "+strings.Replace(path, "/v3/", "/v3beta/", 1), methods[i], r))
			}
		}
	}
	for _, r := range pages {
		if tried[r.name] = true; r.quirks&memberOnly == 0 || address == w.Endpoints()[0] {
			entryPoints = append(entryPoints, w.httpEntryPoint(address, r.name+r.message, nil, r))
		}
	}
	for _, route := range routes {
		assert.True(w.t, tried[route], "the table does not list the route %s", route)
	}
	return append(entryPoints, w.eggrollEntryPoints(conn)...)
}

func (w *world) rpcEntryPoint(conn *grpc.ClientConn, method protoreflect.MethodDescriptor, r row) entryPoint {
	return entryPoint{r, r.name + " " + r.message, func(ctx context.Context, token string) string {
		stream, err := conn.NewStream(withToken(ctx, token), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/"+nameOf(method))
		if err != nil {
			return err.Error()
		}
		_ = stream.SendMsg(w.parse(method.Input().FullName(), r.message, token)) // a failure shows in RecvMsg
		if !method.IsStreamingClient() {
			_ = stream.CloseSend()
		}
		answer := w.parse(method.Output().FullName(), "", "")
		if err := stream.RecvMsg(answer); err != nil {
			return err.Error()
		}
		return prototext.Format(answer)
	}}
}

// routesInSource reads the patterns off the code, since a ServeMux does not list them.
func (w *world) routesInSource() (routes []string) {
	registration := regexp.MustCompile(`(?:\bHTTP\.Handle(?:Func)?\(|\broute\(mux, )"?([^",]+)`)
	w.must(filepath.WalkDir("../../../..", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		source, err := os.ReadFile(path)
		for _, match := range registration.FindAllSubmatch(source, -1) {
			routes = append(routes, string(match[1]))
		}
		return err
	}))
	require.Contains(w.t, routes, "GET /health")
	return routes
}

// pathsOf returns the routes that etcd's schema gives a method, or that are named after it.
func pathsOf(method protoreflect.MethodDescriptor, routes []string) (paths []string) {
	if rule := proto.GetExtension(method.Options(), annotations.E_Http).(*annotations.HttpRule); rule != nil {
		for _, binding := range append([]*annotations.HttpRule{rule}, rule.GetAdditionalBindings()...) {
			paths = append(paths, binding.GetPost())
		}
	}
	if named := strings.ToLower(fmt.Sprintf("/v3/%s/%s", method.Parent().Name(), method.Name())); slices.Contains(routes, named) {
		paths = append(paths, named)
	}
	return paths
}

func (w *world) httpEntryPoint(address, route string, method protoreflect.MethodDescriptor, r row) entryPoint {
	return entryPoint{r, route + " " + r.message, func(ctx context.Context, token string) string {
		var body []byte
		if method != nil {
			body = []byte(protojson.Format(w.parse(method.Input().FullName(), r.message, token)))
		}
		verb, path, _ := strings.Cut(route, " ")
		req, err := http.NewRequestWithContext(ctx, verb, "http://"+address+path, bytes.NewReader(body))
		w.must(err)
		if token != "" {
			req.Header.Set("Authorization", token)
		}
		response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
		if err != nil {
			return err.Error()
		}
		defer response.Body.Close()
		line, _ := bufio.NewReader(response.Body).ReadString('\n')
		require.NotContains(w.t, line, `"Not Found"`, route)
		return response.Status + " " + line
	}}
}

func (w *world) eggrollEntryPoints(conn *grpc.ClientConn) (entryPoints []entryPoint) {
	commands := eggrollpb.NewCommandServiceClient(conn)
	_, err := commands.Call(w.ctx, &eggrollpb.CommandRequest{})
	_, served, found := strings.Cut(err.Error(), " it serves ")
	require.True(w.t, found)
	for name := range strings.SplitSeq(served, ", ") {
		assert.True(w.t, slices.ContainsFunc(eggrollCommands, func(r row) bool { return r.name == name }), "the table does not list the Eggroll command %s", name)
	}
	for _, r := range eggrollCommands {
		kind, text, _ := strings.Cut(r.message, " ")
		entryPoints = append(entryPoints, entryPoint{r, r.name, func(ctx context.Context, token string) string {
			arg, err := proto.Marshal(w.parse(proto.MessageName(&eggrollpb.StoreSetRequest{}).Parent().Append(protoreflect.Name(kind)), text, token))
			w.must(err)
			return fmt.Sprint(commands.Call(withToken(ctx, token), &eggrollpb.CommandRequest{Uri: "v1/cluster-manager/" + r.name, Args: [][]byte{arg}}))
		}})
	}
	return entryPoints
}

// requestEntryPoints tries each Request by the member's session, and by a client's own.
func (w *world) requestEntryPoints() (entryPoints []entryPoint) {
	unary, stream, used := musterrpc.NewStoreServiceClient(membertest.Dial(w.t, w.Endpoints()[0])), w.Client(), map[protoreflect.FullName]bool{}
	for _, r := range requests {
		req := w.parse("muster.v1.Request", r.message, "").(*pb.Request)
		noteFields(req.ProtoReflect(), used)
		entryPoints = append(entryPoints,
			entryPoint{r, "Do " + r.message, func(ctx context.Context, token string) string {
				return fmt.Sprint(unary.Do(withToken(ctx, token), req))
			}},
			entryPoint{r, "Calls " + r.message, func(ctx context.Context, token string) string {
				return fmt.Sprint(stream.WithToken(token).Do(ctx, req))
			}},
		)
	}
	for _, name := range choices {
		message := w.parse(protoreflect.FullName("muster.v1."+name), "", "").ProtoReflect().Descriptor()
		for i, fields := 0, message.Oneofs().Get(0).Fields(); i < fields.Len(); i++ {
			assert.True(w.t, used[fields.Get(i).FullName()], "the table has no request with %s", fields.Get(i).FullName())
		}
	}
	return entryPoints
}

func noteFields(message protoreflect.Message, used map[protoreflect.FullName]bool) {
	for field, value := range message.Range {
		switch used[field.FullName()] = true; {
		case field.Message() == nil || field.IsMap():
		case field.IsList():
			for i := range value.List().Len() {
				noteFields(value.List().Get(i).Message(), used)
			}
		default:
			noteFields(value.Message(), used)
		}
	}
}
