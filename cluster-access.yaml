# The roles and the security group that cluster.yaml names, as a CloudFormation stack. See docs/clusters.md.
Description: Who may reach a boxscore cluster, and what it may reach.

Parameters:
  DataBucket: {Type: String, Description: The bucket that holds the images. It is only read.}
  ResultsBucket: {Type: String, Description: The bucket for runs and scores.}
  DataKey: {Type: String, Default: "", Description: "The ARN of DataBucket's KMS key, if it has one."}
  ResultsKey: {Type: String, Default: "", Description: "The ARN of ResultsBucket's KMS key, if it has one."}
  Vpc: {Type: "AWS::EC2::VPC::Id"}
  YourAddress: {Type: String, AllowedPattern: '(\d+\.){3}\d+', Description: The one address that may use SSH.}

Conditions:
  HasDataKey: {"Fn::Not": [{"Fn::Equals": [{Ref: DataKey}, ""]}]}
  HasResultsKey: {"Fn::Not": [{"Fn::Equals": [{Ref: ResultsKey}, ""]}]}

Resources:
  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: boxscore nodes
      VpcId: {Ref: Vpc}
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {"Fn::Sub": "${YourAddress}/32"}}
  AmongNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties: {GroupId: {Ref: Nodes}, SourceSecurityGroupId: {Ref: Nodes}, IpProtocol: "-1"}

  Buckets:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["s3:ListBucket", "s3:GetObject"]
            Resource:
              - "Fn::Sub": "arn:${AWS::Partition}:s3:::${DataBucket}"
              - "Fn::Sub": "arn:${AWS::Partition}:s3:::${DataBucket}/*"
          - Effect: Allow
            Action: ["s3:ListBucket", "s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
            Resource:
              - "Fn::Sub": "arn:${AWS::Partition}:s3:::${ResultsBucket}"
              - "Fn::Sub": "arn:${AWS::Partition}:s3:::${ResultsBucket}/*"
          - "Fn::If":
              - HasDataKey
              - {Effect: Allow, Action: ["kms:Decrypt"], Resource: {Ref: DataKey}}
              - {Ref: "AWS::NoValue"}
          - "Fn::If":
              - HasResultsKey
              - {Effect: Allow, Action: ["kms:Decrypt", "kms:GenerateDataKey"], Resource: {Ref: ResultsKey}}
              - {Ref: "AWS::NoValue"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
      ManagedPolicyArns: [{Ref: Buckets}]
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: boxscore-worker, Roles: [{Ref: WorkerRole}]}

  # The head also starts workers, and may tag and stop only this cluster's.
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
      ManagedPolicyArns: [{Ref: Buckets}]
      Policies:
        - PolicyName: autoscaling
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: ["ec2:Describe*", "ec2:RunInstances"], Resource: "*"}
              - {Effect: Allow, Action: "iam:PassRole", Resource: {"Fn::GetAtt": [WorkerRole, Arn]}}
              - Effect: Allow
                Action: "ec2:CreateTags"
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Effect: Allow
                Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
                Resource: "*"
                Condition: {StringEquals: {"ec2:ResourceTag/ray-cluster-name": boxscore}}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: boxscore-head, Roles: [{Ref: HeadRole}]}

Outputs:
  SecurityGroup: {Value: {Ref: Nodes}}
